# A subject or style LoRA on Lumina-Image 2.0, from 10 to 50 images, for one GPU of 24 GiB.
# Give it data.sources, such as a kohya folder or [{path: my-dog/, trigger: sks dog}].
extends: lumina/lora

encoders:
  text:
    cache: 256  # these captions repeat

data:
  workers: 2

captions:
  system_prompt: real  # the one that ComfyUI and diffusers use by default
  dropout: 0  # or the subject would enter the prediction that guidance steers away from

train:
  steps: 1000
  batch_size: 2

schedule:
  warmup_steps: 50

ema:
  decay: null

checkpoint:
  keep: null  # the best is often an earlier one, and each holds the adapters alone

sample:
  prompts: []  # give some with your trigger

export:
  format: comfyui
  adapter: true
  dtype: bf16
