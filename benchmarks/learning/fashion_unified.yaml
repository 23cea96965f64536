# A small unified model, from scratch and on bytes, that generates and names Fashion-MNIST images.
family: bagel

model:
  language: {width: 128, layers: 3, heads: 4, kv_heads: 2, mlp_width: 256, vocabulary: 1}
  vision: {width: 64, layers: 2, heads: 4, mlp_width: 128, patch_size: 7, grid: 4, select_layer: -1}
  latents: {patch_size: 4, grid: 7}

encoders: {vae: null}

images:
  latents: {max_side: 28, min_side: 28}
  vit: {max_side: 28, min_side: 28}
  vit_condition: {max_side: 28, min_side: 28}

chat: {question: "Name it."}
text: {weight: 0.5}
flow: {shift: 2}

data:
  sources:
    - {path: fashion, name: draw, task: draw, columns: {caption: label}, holdout: 0.005}
    - {path: fashion, name: name, task: answer, columns: {answer: label}, holdout: 0.005}
  workers: 0

train: {steps: 1800, batch_size: 48}
optimizer: {lr: 1.5e-3, weight_decay: 0.02}
schedule: {kind: cosine, warmup_steps: 50, start: 0.05, floor: 0.03}
ema: {decay: 0.98}
log: {every: 100}
validation: {every: 600, examples: 12}
sample: {steps: 12, shift: 2, guidance: 3, max_tokens: 15}
