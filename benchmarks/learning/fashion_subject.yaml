# A subject LoRA on the model of fashion_mnist.yaml. Give it model.init_from and data.sources.
extends: fashion_mnist.yaml

model: {init_ema: true}
lora: {rank: 8}
captions: {dropout: 0}
train: {steps: 300, batch_size: 16}
optimizer: {lr: 2e-3}
ema: {decay: null}
export: {format: comfyui, adapter: true}
