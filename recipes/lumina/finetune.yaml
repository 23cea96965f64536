# The published fine-tune of Lumina-Image 2.0 (2.6B) at 1024 px. Give it data.sources.
family: lumina

model:
  size: 2B
  init_from: Alpha-VLLM/Lumina-Image-2.0

encoders:  # those of model.init_from
  text:
    cache: 0  # captions rarely repeat at this scale, and one batch is faster than many calls

data:
  workers: 8
  resolutions: [1024]

flow:
  timesteps: lognorm

train:
  steps: 3000000
  batch_size: 1024
  micro_batch_tokens: auto
  activation_checkpointing: auto
  compile: auto
  precision: bf16

optimizer:
  lr: 2e-4
  betas: [0.9, 0.95]
  eps: 1e-15
  clip: 2.0

ema:
  decay: 0.95

checkpoint:
  every: 1000
  keep: 5  # of 42 GB each

sample:
  every: 500
  prompts:
    - A lighthouse on a rocky coast at dusk, long exposure photograph.
    - A watercolour of a fox asleep under ferns.
    - A shop window with a hand-painted sign that reads "OPEN".
    - Three glass marbles, red, green and blue, on a wooden table.
