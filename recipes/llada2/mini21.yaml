# A fine-tune of LLaDA2.1-mini (16B) on GSM8K that keeps its editing, for 8 GPUs of 80 GiB.
extends: llada2/mini

model:
  init_from: inclusionAI/LLaDA2.1-mini

diffusion:
  fill: block
  editing: {}

sample:  # its quality mode
  threshold: 0.7
  editing_threshold: 0.5
