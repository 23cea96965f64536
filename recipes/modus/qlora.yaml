# QLoRA on the released MODUS (14.9B), for one GPU of 24 GiB. Give it data.sources with targets.
extends: modus/lora

lora:
  quantize: nf4
