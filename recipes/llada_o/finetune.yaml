# The published fine-tune of LLaDA-o (15.4B), on your data.sources.
family: llada_o

model:
  init_from: GSAI-ML/LLaDA-o

text:
  weight: 0.25
  layout: ada_len
  fill: 1  # as published. For answers shorter than a block, set it to null

flow:
  shift: 4

data:
  sources:  # with one mandatory sample for each of the 8 GPUs
    - {path: data/t2i, task: draw, weight: 1, mandatory: 8}
    - {path: data/vlm, task: answer, weight: 1}

train:
  steps: 5100
  batch_tokens: 262144  # 32,768 on each of 8 GPUs
  micro_batch_tokens: auto
  activation_checkpointing: auto
  compile: auto
  precision: bf16

optimizer:
  lr: 2.5e-5
  eps: 1e-15

schedule:
  warmup_steps: 300

ema:
  decay: 0.995

checkpoint:
  keep: 2  # of 247 GB each, beside the best
