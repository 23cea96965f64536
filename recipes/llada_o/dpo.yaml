# DPO with LoRA on LLaDA-o (15.4B), for one GPU of 48 GiB. Give it data.sources of
# chosen and rejected images, or answers, or both.
extends: llada_o/lora

preference:
  beta: {text: 0.1, flow: 2500}

dropout: {text: 0, vit: 0, latents: 0}  # or guidance would steer away from what is preferred

optimizer:
  lr: 2e-5
