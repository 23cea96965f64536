# DPO with LoRA on SmolVLM-256M-Instruct, for one GPU of 8 GiB. Give it data.sources of chosen and
# rejected answers.
extends: nanovlm/smolvlm

lora:
  rank: 16

preference:
  beta: 0.1

optimizer:
  lr: 5e-5
