# A fine-tune of LLaDA2.0-flash (103B) on GSM8K, by block diffusion, for 64 GPUs of 80 GiB.
# The published one has train.batch_size=16 optimizer.lr=1e-5 schedule.warmup_ratio=0.03, which
# leaves 48 of them idle. On 16 GPUs it offloads, and needs 1.9 TiB on each host.
extends: llada2/mini

model:
  init_from: inclusionAI/LLaDA2.0-flash
  size: flash

train:
  batch_size: 256  # four samples for each GPU

optimizer:
  lr: 4e-5  # the published one, times the root of the batch's growth

schedule:
  warmup_ratio: 0.1  # of an epoch's 30 steps
