# Trains painter.py on the built-in scenes. Start it in the folder above this one.
family: examples.painter:Painter

data:
  sources: [{path: builtin:scenes, holdout: 0.05}]
  workers: 0

train: {steps: 400, batch_size: 16}
optimizer: {lr: 0.01}
schedule: {kind: cosine, warmup_steps: 10}
log: {every: 20}
validation: {every: 100}

sample:
  every: 100
  prompts:
    - a red circle on white
    - a green square on black
    - a blue triangle on white
    - a yellow triangle on black
    - a purple circle on gray
    - a blue square on gray
