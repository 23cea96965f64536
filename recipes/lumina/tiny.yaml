# A small Lumina that learns the built-in scenes on a CPU in minutes, with no download.
family: lumina

model:
  size: tiny

encoders:
  text: {path: builtin}
  vae: null

data:
  sources:
    - path: builtin:scenes
  workers: 1
  resolutions:
    - {size: 24, shift: 3, buckets: [24x24, 32x24, 24x32]}

captions:
  system_prompt: none

flow:
  timesteps: lognorm
  pooled_weight: 0  # images this small pool to a single patch

train:
  steps: 1400
  batch_size: 12

optimizer:
  lr: 2e-3

schedule:
  warmup_steps: 20
  start: 0.05

ema:
  decay: 0.99

checkpoint:
  every: 500

log:
  every: 50

sample:
  every: 500
  solver: euler
  steps: 10
  shift: 3
  guidance: 3
  guidance_until: 0.3
  guidance_norm: none
  batch_size: 16
  prompts:
    - a red circle on white
    - a green square on black
    - a blue triangle on white
    - a yellow circle on black
    - a purple square on white
    - a red triangle on gray
    - a blue square on gray
    - a yellow triangle on black
    - a green circle on white
    - a purple triangle on white
    - a red square on black
    - a blue circle on gray
