# LoRA on both experts of LLaDA-o (15.4B), for one GPU of 48 GiB. Give it data.sources.
extends: bagel/lora
family: llada_o

model:
  init_from: GSAI-ML/LLaDA-o

text:
  weight: 0.25
  layout: ada_len

flow:
  shift: 4
