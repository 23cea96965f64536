# MODUS's third published stage: as the second, with up to three conditions.
extends: modus/stage2

model:
  init_from: runs/modus-stage2

tasks:
  max_conditions: 3

chat:
  max_tokens: 16384

train:
  steps: 50000
  batch_tokens: 1048576  # 16,384 on each of 64 GPUs
