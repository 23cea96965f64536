# BAGEL's published pretraining script: 14.6B from Qwen2.5-7B and SigLIP, on your data.sources.
family: bagel

model:
  language: Qwen/Qwen2.5-7B-Instruct
  vision: HuggingFaceM4/siglip-so400m-14-980-flash-attn2-navit

data:
  sources:  # with one mandatory sample for each of the 8 GPUs
    - {path: data/t2i, task: draw, weight: 1, mandatory: 8}
    - {path: data/edit, task: edit, weight: 1}
    - {path: data/vlm.jsonl, task: answer, weight: 1, mandatory: 8}

train:
  steps: 500000
  batch_tokens: 262144  # 32,768 on each of 8 GPUs
  micro_batch_tokens: auto
  activation_checkpointing: auto
  compile: auto
  precision: bf16

optimizer:
  lr: 1e-4
  eps: 1e-15

schedule:
  warmup_steps: 2000

ema:
  decay: 0.9999

checkpoint:
  every: 2000
  keep: 2  # of 234 GB each, beside the best

sample:
  every: 2000
