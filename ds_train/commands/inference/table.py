"""The results of `ds-train eval`, with a row for each model."""

import itertools
from collections.abc import Sequence
from typing import Any

from ds_train.terminal import printable_line

Result = dict[str, Any]
_COUNTS = ("samples", "skipped", "cut")


def table(names: Sequence[str], results: Sequence[Result]) -> str:
    keys = [key for key in dict.fromkeys(itertools.chain(*results)) if not key.endswith("_stderr")]
    keys = [k for k in keys if k not in ("checkpoint", "source") and not k.startswith("accuracy")]
    accuracies = [result.get("accuracy") for result in results]
    metrics = [key for key in keys if key not in _COUNTS]
    repeated = [key for key in metrics if [result.get(key) for result in results] == accuracies][:1]

    def cell(result: Result, key: str) -> str:
        value, error = result.get(key), result.get(f"{key}_stderr")
        if not isinstance(value, float):
            return "-" if value is None else f"{value:,}" if isinstance(value, int) else value
        return f"{value:.4f}" if error is None else f"{value:.4f} ± {error:.4f}"

    rows = [["checkpoint", *(f"accuracy ({key})" if key in repeated else key for key in keys)]]
    rows += [[n, *(cell(r, key) for key in keys)] for n, r in zip(names, results, strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(printable_line("  ".join(map(str.ljust, r, widths)).rstrip()) for r in rows)
