# A small BAGEL that generates, edits and answers about the built-in scenes, with no download.
family: bagel

model:
  language: {width: 96, layers: 3, heads: 2, kv_heads: 2, mlp_width: 192, vocabulary: 1}
  vision: {width: 48, layers: 2, heads: 3, mlp_width: 96, patch_size: 6, grid: 4, select_layer: -1}
  latents: {patch_size: 4, grid: 64}
  interpolate_positions: true  # neighbouring patches get positions that are easier to tell apart

encoders:
  vae: null

images:
  latents: {max_side: 24, min_side: 16}
  vit: {max_side: 24, min_side: 12}
  vit_condition: {max_side: 18, min_side: 12}

flow:
  shift: 3

text:
  weight: 0.25

data:
  sources:
    - {path: "builtin:scenes", holdout: 0.03, weight: 3}
    - {path: "builtin:edits", holdout: 0.03, weight: 1}
    - {path: "builtin:questions", holdout: 0.03, weight: 1}
  workers: 1

train:
  steps: 2000
  batch_size: 15

optimizer:
  lr: 2e-3

schedule:
  kind: cosine
  warmup_steps: 20
  start: 0.05
  floor: 0.1

ema:
  decay: 0.98

checkpoint:
  every: 500

log:
  every: 50

validation:
  every: 500
  examples: 8

sample:
  every: 500
  steps: 10
  guidance: 3
  max_tokens: 15
  prompts:
    - a red circle on white
    - a green square on black
    - a blue triangle on gray
    - a yellow circle on black
    - a purple square on white
    - a red triangle on black
    - {text: make it green, image: "builtin:scenes/2000", task: edit}
    - {text: paint it yellow, image: "builtin:scenes/2001", task: edit}
    - {text: put it on black, image: "builtin:scenes/2003", task: edit}
    - {text: "Which color?", image: "builtin:scenes/2000"}
    - {text: "Which shape?", image: "builtin:scenes/2001"}
