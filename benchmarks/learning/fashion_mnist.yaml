# A 1.4M-parameter Lumina on Fashion-MNIST's pixels, with SmolLM2 as its text encoder.
family: lumina

model:
  size: tiny
  width: 128
  layers: 4
  heads: 4
  kv_heads: 2
  rope_dims: [4, 14, 14]

encoders:
  text: {path: HuggingFaceTB/SmolLM2-135M}
  vae: null

data:
  workers: 1
  resolutions: [{size: 28, buckets: [28]}]

captions: {system_prompt: none}
flow: {timesteps: lognorm, pooled_weight: 0}
train: {steps: 1000, batch_size: 32}
optimizer: {lr: 1.5e-3}
schedule: {kind: cosine, warmup_steps: 20, floor: 0.1}
ema: {decay: 0.98}
log: {every: 100}
sample: {solver: euler, steps: 12, shift: 2, guidance: 3, guidance_norm: none, batch_size: 50}
