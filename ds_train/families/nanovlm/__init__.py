"""nanoVLM and SmolVLM: a SigLIP tower, a pixel-shuffle projector and a Llama-style decoder."""
