"""LLaDA2: masked and block diffusion, on its mixture of experts or on a dense backbone."""
