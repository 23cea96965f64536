# QLoRA on LLaDA2.0-mini (16B), for one GPU of 24 GiB. It trains on GSM8K, or your data.sources.
extends: llada2/lora

lora:
  quantize: nf4
