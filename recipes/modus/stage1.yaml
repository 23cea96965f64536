# MODUS's first published stage: from BAGEL-7B-MoT, one condition, with instructions.
family: modus

model:
  init_from: ByteDance-Seed/BAGEL-7B-MoT

tasks:
  target_instructions: true

data:
  sources:  # with one mandatory sample for each of the 64 GPUs
    - &rows {path: "data/any2any/*.parquet", target: rgb, weight: 1, mandatory: 64}
    - {path: "data/vlm/*.parquet", task: answer, weight: 1, mandatory: 64}
    - &codes {<<: *rows, target: det, weight: 5, mandatory: false}
    - {<<: *codes, target: cocodet}
    - {<<: *codes, target: dino}
    - {<<: *codes, target: dinolocal}
    - {<<: *codes, target: clip}
    - {<<: *codes, target: imagebind}
    - {<<: *codes, target: imagebindlocal}

chat:
  max_tokens: 14336

train:
  steps: 14000  # of the 50,000 configured there, where the next stage took over
  batch_tokens: 917504  # 14,336 on each of 64 GPUs
  micro_batch_tokens: auto
  activation_checkpointing: auto
  compile: auto
  precision: bf16

optimizer:
  lr: 2e-5
  eps: 1e-15

schedule:
  warmup_steps: 2000

ema:
  decay: 0.9999

checkpoint:
  every: 2000
  keep: 2  # of 239 GB each, beside the best
