"""The adapter files of peft, diffusers, kohya and ComfyUI."""
