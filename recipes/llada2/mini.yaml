# The published fine-tune of LLaDA2.0-mini (16B) on GSM8K, by block diffusion.
family: llada2
deepspeed: auto  # offloads where the GPUs cannot hold it, which eight of 80 GiB can

parallel:
  experts: auto  # at one sample for each GPU, sending tokens is cheaper than sending weights

model:
  init_from: inclusionAI/LLaDA2.0-mini

chat:
  max_tokens: 2048

diffusion:
  block_size: 32
  noise: [0.3, 0.8]
  fill: full  # as published; 'block' is far cheaper, and another objective

data:
  sources:
    - {path: openai/gsm8k, config: main}

train:
  epochs: 1
  batch_size: 8
  micro_batch_tokens: auto
  activation_checkpointing: auto
  compile: auto
  precision: bf16

optimizer:
  lr: 1e-5
  betas: [0.9, 0.999]
  weight_decay: 0.1

schedule:
  kind: cosine
  warmup_ratio: 0.03
  floor: 0.01

checkpoint:
  every: 500
  keep: 2  # of 195 GB each, beside the best

validation:
  sources:
    - {path: openai/gsm8k, config: main, split: test, limit: 256}
  every: 500
  metric: loss/answer
  examples: 0  # each of an answer's passes would fetch the offloaded weights

sample:
  max_tokens: 512
