# LoRA on LLaDA2.0-mini (16B), for one GPU of 40 GiB. It trains on GSM8K, or your data.sources.
extends: llada2/mini
deepspeed: zero3

lora:
  rank: 16  # on attention and the shared MLPs; the routed experts stay as they are

optimizer:
  lr: 1e-4
  weight_decay: 0
