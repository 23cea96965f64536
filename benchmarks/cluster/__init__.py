"""The real engine's step for rank 0 of a cluster, on a process group that sends nothing."""

import os

os.environ["DS_ACCELERATOR"] = "cpu"  # also on a machine that has GPUs
