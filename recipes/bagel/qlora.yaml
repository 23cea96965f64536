# QLoRA on BAGEL-7B-MoT (14.6B), for one GPU of 24 GiB. Give it data.sources.
extends: bagel/lora

lora:
  quantize: nf4
