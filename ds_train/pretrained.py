"""Loading other people's models by path or Hub name, with short errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from ds_train.errors import UserError, first_line


@contextmanager
def loading(key: str, location: str) -> Iterator[None]:
    """Reports a failure inside the block against the recipe's `key`."""
    try:
        yield
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            hint = "It runs its own code; if you trust it, set trust_remote_code beside this key."
        else:
            hint = "Check the path or name. For a gated model, accept its terms and log in."
        raise UserError(f"{key}: cannot load {location}: {first_line(error)} {hint}") from None
