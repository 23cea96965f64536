# A small mixture of experts that learns to sort digits by block diffusion, with no download.
family: llada2

model:
  size: tiny

data:
  sources:
    - {path: "builtin:sorting", holdout: 0.025}
  workers: 1

diffusion:
  block_size: 4
  noise: [0.3, 1.0]  # decoding starts each block fully masked

train:
  steps: 1000
  batch_size: 24

optimizer:
  lr: 3e-3

schedule:
  kind: cosine
  warmup_steps: 50
  start: 0.05
  floor: 0.03

log:
  every: 50

validation:
  every: 250
  examples: 8

sample:
  every: 0
  max_tokens: 16
  prompts: ["31415926", "2718281828"]
