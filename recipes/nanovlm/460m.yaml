# The published nanoVLM 460M: SigLIP2 and SmolLM2-360M, trained on FineVision.
family: nanovlm

model:
  vision: {path: google/siglip2-base-patch16-512}
  language: {path: HuggingFaceTB/SmolLM2-360M-Instruct}
  pixel_shuffle: 4

images:
  max_side: 2048
  enlarge: true

chat:
  max_tokens: 4096
  min_ratings: {relevance: 1, image_correspondence: 1, visual_dependency: 1, formatting: 1}

data:
  sources:
    - {path: HuggingFaceM4/FineVision_concat_shuffled_2, holdout: 0.0002}
  workers: 8

train:
  steps: 40000
  batch_tokens: 304000  # what 8 GPUs x 8 passes x 2 rows of 4,096 hold when 58% full
  micro_batch_tokens: auto
  activation_checkpointing: auto
  compile: auto
  precision: bf16

optimizer:
  lr: 5e-5
  part_lr: {vision: 5e-5, projector: 0.00512, language: 5e-5}
  betas: [0.9, 0.999]
  weight_decay: 0.01

schedule:
  kind: cosine
  warmup_ratio: 0.03
  floor: 0.1

checkpoint:
  every: 500
  keep: 3

log:
  every: 100

validation:
  every: 500
