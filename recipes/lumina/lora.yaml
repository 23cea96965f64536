# LoRA on Lumina-Image 2.0 at 1024 px, for one GPU of 24 GiB. Give it data.sources.
extends: lumina/finetune

lora:
  rank: 16

data:
  workers: 4
  pooled_buckets: true  # so that one `ds-train cache` serves this recipe and the full fine-tune

flow:
  pooled_weight: 0

train:
  steps: 2000
  batch_size: 4

optimizer:
  lr: 1e-4
  eps: 1e-8

schedule:
  warmup_steps: 100

checkpoint:
  every: 250

sample:
  every: 250
