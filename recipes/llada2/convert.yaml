# SmolLM2-135M turned into a block-diffusion model on plain text, in LLaDA2.0's three phases.
# Give it data.sources, with a holdout. It fits a CPU; a useful model needs billions of tokens, so
# on GPUs raise chat.max_tokens, train.batch_tokens and every number of steps.
family: llada2

model:
  backbone: HuggingFaceTB/SmolLM2-135M

chat:
  max_tokens: 256

diffusion:
  block_schedule:
    # Warm-up: from nearly autoregressive to one block for the whole piece.
    - {block_size: 1, steps: 3}
    - {block_size: 4, steps: 5}
    - {block_size: 32, steps: 5}
    - {block_size: 64, steps: 5}
    # Stable: full attention, which needs no clean copy.
    - {block_size: 256, steps: 24}
    # Decay: down to the size that it will decode with.
    - {block_size: 64, steps: 6}
  block_size: 32
  labels: shifted  # what a causal model already does
  noise: [0.05, 1.0]  # below that, 1/t lets one token outweigh a step
  weighting: inverse_rate
  mask_noise: 0.1  # about the size of the other embeddings
  mask_noise_steps: 10

data:
  workers: 0

train:
  steps: 60
  batch_tokens: 768
  micro_batch_tokens: 768

optimizer:
  lr: 3e-4

schedule:
  kind: wsd
  warmup_steps: 5
  start: 0.1
  floor: 0.1

checkpoint:
  keep: 2

validation:
  every: 0
  at_start: true
  metric: loss/answer
