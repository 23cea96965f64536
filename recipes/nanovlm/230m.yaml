# The published nanoVLM 230M: SigLIP2 and SmolLM2-135M, trained on FineVision.
extends: nanovlm/460m

model:
  language: {path: HuggingFaceTB/SmolLM2-135M}
