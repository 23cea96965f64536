# QLoRA on LLaDA-o (15.4B), for one GPU of 24 GiB. Give it data.sources.
extends: llada_o/lora

lora:
  quantize: nf4
