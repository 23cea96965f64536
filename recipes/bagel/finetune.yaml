# The published fine-tune of BAGEL-7B-MoT (14.6B), on your data.sources.
extends: bagel/pretrain

model:
  init_from: ByteDance-Seed/BAGEL-7B-MoT
  language: {path: null}
  vision: {path: null}

chat:
  max_tokens: 10240

train:
  steps: 10000  # none is published
  batch_tokens: 81920  # 10,240 on each of 8 GPUs

optimizer:
  lr: 2e-5
