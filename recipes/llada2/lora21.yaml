# LoRA on LLaDA2.1-mini (16B) that keeps its editing, for one GPU of 40 GiB. It trains on GSM8K, or
# your data.sources.
extends: llada2/mini21
deepspeed: zero3

lora:
  rank: 16  # on attention and the shared MLPs; the routed experts stay as they are

optimizer:
  lr: 1e-4
  weight_decay: 0
