# SigLIP2 at 224 px joined to SmolLM2-135M by training the projector alone. Fits a CPU.
family: nanovlm

model:
  vision: {path: google/siglip2-base-patch16-224}
  language: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
  pixel_shuffle: 2  # 49 tokens for an image

chat:
  max_tokens: 1024

data:
  sources:
    - {path: "builtin:scenes", holdout: 0.03}
  workers: 0

train:
  steps: 100
  batch_size: 4
  micro_batch_tokens: 2048

optimizer:
  lr: 1e-3
  part_lr: {vision: 0, language: 0}

schedule:
  kind: cosine
  warmup_steps: 5
  start: 0.1
  floor: 0.1

checkpoint:
  keep: 2

validation:
  every: 50
  at_start: true

sample:
  max_tokens: 32
