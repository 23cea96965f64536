# Fine-tunes SmolVLM-256M-Instruct in its own prompt and image format. Give it data.sources.
family: nanovlm

model:
  init_from: HuggingFaceTB/SmolVLM-256M-Instruct

train:
  epochs: 1
  batch_size: 16
  micro_batch_tokens: auto
  activation_checkpointing: auto
  compile: auto

optimizer:
  lr: 2e-5
  part_lr: {vision: 0}
  betas: [0.9, 0.999]
  weight_decay: 0.01

schedule:
  kind: cosine
  warmup_ratio: 0.03
  floor: 0.1

checkpoint:
  every: 500
  keep: 3

validation:
  every: 500
