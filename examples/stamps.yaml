# LoRA on Tux Paint's stamps. With a GPU, extend lumina/lora instead, and leave out init_from.
extends: small_lumina.yaml

model: {init_from: runs/small-lumina}
lora: {rank: 16}

data:
  sources:
    - path: /usr/share/tuxpaint/stamps
      lines: first  # the others are translations

run: {dir: runs/stamps}
train: {steps: 300}

sample:
  prompts: [A red apple., A banana., A green frog., A blue flower.]
