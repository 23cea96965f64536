# A stand-in for the published Lumina that a CPU can train: the same parts, each very small.
extends: lumina/tiny

model: {patch_size: 1}

encoders:
  text: {path: sentence-transformers/all-MiniLM-L6-v2}
  vae: {path: runs/small-vae, channels: 8, stride: 8}  # from small_vae.py

data:
  resolutions: [{size: 48, shift: 3, buckets: [48x48, 64x48, 48x64]}]

captions: {system_prompt: real}  # the one that Lumina2Pipeline adds

run: {dir: runs/small-lumina}
train: {steps: 500}
