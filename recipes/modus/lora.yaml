# LoRA on the released MODUS (14.9B), for one GPU of 48 GiB. Give it data.sources with targets.
extends: bagel/lora
family: modus

model:
  init_from: EPFL-VILAB/MODUS

tasks:
  target_instructions: false  # as it was trained
