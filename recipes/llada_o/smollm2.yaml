# LLaDA-o from SmolLM2-135M and SigLIP2, on pixels, with DINOv2 for REPA and REG. Fits a CPU.
family: llada_o

model:
  language: HuggingFaceTB/SmolLM2-135M
  vision: google/siglip2-base-patch16-224
  latents: {patch_size: 4, grid: 8}
  qk_norm: false  # SmolLM2 was trained without it

encoders:
  vae: null

images:
  latents: {max_side: 20, min_side: 12}
  vit: {max_side: 64, min_side: 32}
  vit_condition: {max_side: 48, min_side: 32}

alignment:
  teacher: facebook/dinov2-small
  layer: 8
  repa_weight: 0.5
  reg_weight: 0.03

text:
  weight: 0.25

data:
  sources:
    - {path: "builtin:scenes", holdout: 0.015, weight: 3}
    - {path: "builtin:edits", holdout: 0.005, weight: 1}
    - {path: "builtin:questions", holdout: 0.015, weight: 2}
  workers: 0

train:
  steps: 40
  batch_size: 6

optimizer:
  lr: 2e-4
  part_lr: {vit: 0, connector: 1e-3, latents: 2e-3, alignment: 2e-3}

schedule:
  kind: cosine
  warmup_steps: 4
  start: 0.2
  floor: 0.1

checkpoint:
  keep: 2

log:
  every: 5

validation:
  at_start: true

sample:
  max_tokens: 7
  block_size: 4
