"""Imported once by the server that test ranks fork from, which saves each of them seconds."""

import gc
import importlib
import os

os.environ["DS_ACCELERATOR"] = "cpu"  # ranks on a GPU are spawned, and never forked
for name in (
    "datasets",
    "diffusers.models.autoencoders.autoencoder_kl",
    "torch.utils.tensorboard",
    "ds_train.train",
    "ds_train.commands.train.callbacks",
    "ds_train.trainer.build",
):
    importlib.import_module(name)

gc.freeze()  # DeepSpeed collects garbage often, and need not walk all these modules each time
