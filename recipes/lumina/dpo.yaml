# DPO with LoRA on Lumina-Image 2.0 at 1024 px, for one GPU of 24 GiB. Give it data.sources of
# chosen and rejected images.
extends: lumina/lora

preference:
  beta: 2500

captions:
  dropout: 0  # a preference learned without the prompt would be what guidance steers away from

train:
  batch_size: 16  # a pair says little, as the error at one timestep is noisy

optimizer:
  lr: 2e-5
