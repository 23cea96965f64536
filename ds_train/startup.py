"""What a process settles before it imports PyTorch."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

from ds_train.files import cache_path

_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def set_default_environment() -> None:
    """A variable that the user has set stays as it is."""
    # Every pack has another size, so fixed segments fill with gaps that nothing fits.
    if os.environ.keys().isdisjoint(_ALLOCATOR_VARIABLES):
        os.environ[_ALLOCATOR_VARIABLES[0]] = "expandable_segments:True"
    # The compiler's own choice lies in /tmp, which a reboot or the end of a cluster job empties.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_path() / "compiler"))


@contextmanager
def importing() -> Iterator[None]:
    """Libraries make millions of lasting objects, which each garbage collection would walk."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
