# A small nanoVLM, from scratch and on bytes, that names Fashion-MNIST's products.
family: nanovlm

model:
  vision: {width: 96, layers: 3, heads: 4, mlp_width: 192, patch_size: 7, tile_size: 28}
  language: {width: 96, layers: 2, heads: 4, kv_heads: 2, mlp_width: 192}
  pixel_shuffle: 2

chat: {question: "What is it?"}

data:
  sources:
    - {path: fashion, columns: {answer: label}, holdout: 0.01}
  workers: 0

train: {steps: 1200, batch_size: 48}
optimizer: {lr: 1.5e-3, weight_decay: 0.05}
schedule: {kind: cosine, warmup_steps: 50, start: 0.05, floor: 0.02}
log: {every: 100}
validation: {every: 400, examples: 12}
sample: {max_tokens: 16}
