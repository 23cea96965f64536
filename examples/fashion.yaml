# LoRA on SmolVLM-256M, small enough for a CPU. examples/fashion_questions.py writes its data.
extends: nanovlm/lora

data:
  sources: [fashion/train.jsonl]

images: {max_side: 512}  # one tile for each image
train: {batch_size: 4}
optimizer: {lr: 5e-4}
