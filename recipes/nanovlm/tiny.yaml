# A small nanoVLM that learns to describe the built-in scenes on a CPU, with no download.
family: nanovlm

model:
  pixel_shuffle: 2

data:
  sources:
    - {path: "builtin:scenes", holdout: 0.05}
  workers: 1

train:
  steps: 1200
  batch_size: 16

optimizer:
  lr: 2e-3

schedule:
  kind: cosine
  warmup_steps: 20
  start: 0.05
  floor: 0.1

log:
  every: 50

validation:
  every: 300
  examples: 12

sample:
  max_tokens: 40
