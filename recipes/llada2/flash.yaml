# The published fine-tune of LLaDA2.0-flash (103B) on GSM8K, by block diffusion.
extends: llada2/mini

model:
  init_from: inclusionAI/LLaDA2.0-flash
  size: flash

train:
  batch_size: 16
