# LoRA on SmolLM2-135M as the next-token model that it is. No sample has an image.
family: nanovlm

model:
  language: HuggingFaceTB/SmolLM2-135M-Instruct

lora:
  rank: 16
  full_parts: [vision, projector]

data:
  sources:
    - {path: openai/gsm8k, config: main}
  workers: 0

train:
  steps: 30
  batch_size: 4
  precision: fp32

optimizer:
  lr: 1e-3

schedule:
  kind: linear
  warmup_steps: 3
  start: 0.1
  floor: 0.1

validation:
  sources:
    - {path: openai/gsm8k, config: main, split: test, limit: 64}
  every: 0
  examples: 0
