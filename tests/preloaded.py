"""Imported once by the server that test ranks fork from, which saves each of them seconds."""

import gc

import datasets  # noqa: F401
import diffusers.models.autoencoders.autoencoder_kl  # noqa: F401

import ds_train.engine.loop
import ds_train.families.llada2.family
import ds_train.families.lumina.family
import ds_train.families.modus.family
import ds_train.families.nanovlm.family
import ds_train.families.unified.bagel
import ds_train.families.unified.llada_o  # noqa: F401

gc.freeze()  # DeepSpeed collects garbage often, and need not walk all these modules each time
