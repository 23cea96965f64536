"""The hooks through which periodic work joins the training loop."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ds_train.checkpoint.format import Checkpoint
from ds_train.family import Family
from ds_train.trainer.step import Request, StepResult

if TYPE_CHECKING:
    from ds_train.trainer.trainer import Trainer


class Callback:
    """Every rank has one, and calls its hooks in the same order, so they may use collectives.

    `trainer.folder`, through which results are logged, is None except on the first rank.
    """

    def __init__(self, trainer: "Trainer") -> None:
        """The weights are loaded. What must be undone at the end goes to `trainer.cleanups`."""
        self.trainer = trainer

    @staticmethod
    def check(family: Family[Any], resumed: Checkpoint | None, num_ranks: int) -> None:
        """Raises `UserError` before any time is spent. `ds-train check` calls it too."""

    # Around the steps

    def on_start(self) -> None:
        """Before the first step of this start, even if none is left."""

    def before_step(self) -> None:
        """Before the step's data is awaited."""

    def requests(self) -> Iterable[Request]:
        """What this rank asks of all. They agree on it before each step, in `trainer.requests`."""
        return ()

    def after_step(self, result: StepResult) -> None:
        """`trainer.progress` counts the step by now."""

    def after_last_step(self) -> None:
        """Of this start. Its checkpoint may still be being written."""

    def on_end(self) -> None:
        """All checkpoints are complete. `trainer.is_finished` is false if the run was stopped."""

    # Around a checkpoint

    def before_checkpoint(self) -> None:
        """Of the current step."""

    def manifest_fields(self) -> Mapping[str, Any]:
        """What it adds to that checkpoint's manifest. No collective: another thread may ask."""
        return {}

    def after_checkpoint(self, step: int) -> None:
        """That step's checkpoint is complete. Ranks may learn so at different steps."""

    def after_rescue(self, has_saved: bool) -> None:
        """The run has failed, and tried to save. In a thread, while collectives may hang."""
