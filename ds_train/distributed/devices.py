"""What differs between devices: the default precision, the peak FLOP/s and the memory gauge."""

import ctypes
import os
import resource
import sys
import time
from typing import Literal

import torch

from ds_train.recipe.train_schema import Precision

DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}
CPU = "CPU"
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
# Dense 16-bit TFLOP/s. The first name that the device's name contains applies.
_PEAK_TFLOPS = {"H100 PCIe": None, "NVL": None, "H100": 989, "H200": 989, "A100": 312}


def default_precision(device: torch.device) -> Precision:
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"


def precision_alone(asked: Literal["auto", Precision], device: torch.device) -> Precision:
    """For a command without the engine. Half precision would only slow a CPU down."""
    return default_precision(device) if asked == "auto" or device.type == "cpu" else asked


def use_precision(precision: Precision) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision != "fp32"
    # An H100 would prefer cuDNN's attention, which builds a plan for each new shape of a pack.
    torch.backends.cuda.enable_cudnn_sdp(False)


def use_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    # That would fill new memory with NaNs, and DeepSpeed sums the padding of its partitions.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def reuse_freed_memory() -> None:
    """Gives the CPU what PyTorch's allocator gives a GPU.

    glibc returns large blocks to the system, and each step would fault their pages in again.
    """
    if "MALLOC_MMAP_THRESHOLD_" in os.environ:  # the user has chosen
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)


def encoder_dtype(precision: Precision) -> torch.dtype:
    """Frozen encoders have no loss scaling to protect them, and many overflow in fp16."""
    return torch.bfloat16 if precision == "bf16" else torch.float32


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else CPU


def stated_tflops(name: str) -> float | None:
    """The maker's 16-bit figure, for a GPU that is known."""
    return next((rate for model, rate in _PEAK_TFLOPS.items() if model in name), None)


def peak_flops(device: torch.device, precision: Precision) -> float:
    """The maker's figure for a known GPU, and otherwise the best of a few matmuls."""
    tflops = stated_tflops(device_name(device))
    if tflops and precision in ("bf16", "fp16"):
        return tflops * 1e12
    side = 4096 if device.type == "cuda" else 512
    matrix = torch.ones(side, side, device=device, dtype=DTYPES[precision])
    seconds = []
    for _ in range(8):
        started = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)[0, 0].item()  # waits for the device
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds)


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
