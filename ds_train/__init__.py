"""One DeepSpeed ZeRO loop for several model families. docs/architecture.md names what is public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ds_train.api.inference import Model, evaluate, load
    from ds_train.api.training import Run, fit
    from ds_train.errors import UserError

__all__ = ["Model", "Run", "UserError", "evaluate", "fit", "load"]
_HOMES = {"Run": "api.training", "fit": "api.training", "UserError": "errors"}


def __getattr__(name: str) -> Any:
    """Imports on first use, as torch takes seconds."""
    if name not in __all__:
        raise AttributeError(f"module 'ds_train' has no attribute '{name}'")
    return getattr(importlib.import_module(f"ds_train.{_HOMES.get(name, 'api.inference')}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
