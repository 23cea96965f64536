# DPO with LoRA on LLaDA2.0-mini (16B), for one GPU of 40 GiB. It trains on UltraFeedback, or on
# your data.sources of chosen and rejected answers.
extends: llada2/lora

preference:
  beta: 0.1

diffusion:
  fill: block
  noise: [0.05, 1.0]  # the bound is over all mask rates

data:
  sources:
    - {path: trl-lib/ultrafeedback_binarized, holdout: 0.005}

train:
  batch_size: 32

optimizer:
  lr: 2e-5

validation:
  sources: []
  metric: loss
