# LoRA on Lumina-Image 2.0 at 1024 px, for one GPU of 24 GiB. Give it data.sources.
extends: lumina/finetune

lora:
  rank: 16

data:
  workers: 4

train:
  steps: 2000
  batch_size: 4
  micro_batch_tokens: 8704  # 2 pictures
  fp32_reduce: false

optimizer:
  lr: 1e-4
  eps: 1e-8

schedule:
  warmup_steps: 100

checkpoint:
  every: 250

sample:
  every: 250
