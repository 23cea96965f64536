"""BAGEL and LLaDA-o: one Mixture-of-Transformers that understands and generates images."""
