"""Imported once by the server that test ranks fork from, which saves each of them seconds."""

import gc

import datasets  # noqa: F401
import diffusers.models.autoencoders.autoencoder_kl  # noqa: F401

gc.freeze()  # DeepSpeed collects garbage often, and need not walk all these modules each time
