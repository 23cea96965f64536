# LoRA on both experts of BAGEL-7B-MoT (14.6B), for one GPU of 48 GiB. Give it data.sources.
family: bagel

model:
  init_from: ByteDance-Seed/BAGEL-7B-MoT

lora:
  rank: 16

data:
  workers: 4

chat:
  max_tokens: 12288  # an edit of 1024 px: the given latents and patches, and the noised latents

train:
  steps: 2000
  batch_size: 8
  micro_batch_tokens: auto
  activation_checkpointing: auto
  compile: auto
  precision: bf16

optimizer:
  lr: 1e-4
  freeze: [vit]

schedule:
  warmup_steps: 100

checkpoint:
  every: 250
  keep: 3
