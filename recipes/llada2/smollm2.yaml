# SmolLM2-135M turned into a block-diffusion model on GSM8K. Fits a CPU.
family: llada2

model:
  backbone: HuggingFaceTB/SmolLM2-135M

chat:
  max_tokens: 512

diffusion:
  block_size: 16
  labels: shifted  # what a causal model already does

data:
  sources:
    - {path: openai/gsm8k, config: main}
  workers: 0

train:
  steps: 35
  batch_size: 3
  micro_batch_tokens: 1536

optimizer:
  lr: 3e-4

schedule:
  kind: linear
  warmup_steps: 5
  start: 0.1
  floor: 0.1

checkpoint:
  keep: 2

validation:
  sources:
    - {path: openai/gsm8k, config: main, split: test, limit: 128}
  every: 0
  at_start: true
  metric: loss/answer
  examples: 1

sample:
  max_tokens: 64
