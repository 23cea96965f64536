# LoRA on SmolVLM-256M-Instruct's language model, for one GPU of 8 GiB. Give it data.sources.
extends: nanovlm/smolvlm

lora:
  rank: 16
  full_parts: [projector]

optimizer:
  lr: 2e-4
  part_lr: {projector: 2e-5}
