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
    - {size: 32, buckets: [32x32, 40x24, 24x40]}

captions:
  system_prompt: none

flow:
  timesteps: lognorm
  pooled_weight: 0.25

train:
  steps: 700
  batch_size: 24

optimizer:
  lr: 3e-3

schedule:
  warmup_steps: 20
  start: 0.05

ema:
  decay: 0.98

checkpoint:
  every: 250

log:
  every: 25

sample:
  every: 250
  solver: euler
  steps: 16
  shift: 2
  guidance: 3
  batch_size: 16
  prompts:
    - a red circle on the left, white background
    - a green square on the right, black background
    - a blue triangle in the middle, white background
    - a yellow circle at the top, black background
    - a purple square at the bottom, white background
    - a red triangle on the right, gray background
    - a blue square on the left, gray background
    - a yellow triangle at the bottom, black background
    - a green circle in the middle, white background
    - a purple triangle at the top, white background
    - a red square in the middle, black background
    - a blue circle on the right, white background
