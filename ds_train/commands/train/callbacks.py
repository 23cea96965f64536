"""The callbacks of a training run."""

from typing import Any

from ds_train.checkpoint.format import Checkpoint, checkpoint_path
from ds_train.commands.export.command import check_export, export_finished_run
from ds_train.family import Family
from ds_train.trainer.callback import Callback
from ds_train.trainer.callbacks.checkpointing import Checkpointing
from ds_train.trainer.callbacks.evaluation import EvaluationJobs
from ds_train.trainer.callbacks.guards import NanGuard, SkipGuard
from ds_train.trainer.callbacks.metrics import Metrics
from ds_train.trainer.callbacks.previews import Previews
from ds_train.trainer.callbacks.profiler import Profiler
from ds_train.trainer.callbacks.stops import StopRequests
from ds_train.trainer.callbacks.validation import Validation


class FinalExport(Callback):
    """It lies here as it runs another command."""

    @staticmethod
    def check(family: Family[Any], resumed: Checkpoint | None, num_ranks: int) -> None:
        check_export(family, resumed)

    def on_end(self) -> None:
        trainer, settings = self.trainer, self.trainer.recipe.export
        if not (settings and trainer.is_finished):
            return
        trainer.watchdog.enter("exporting a checkpoint", is_timed=False)
        if trainer.ranks.is_first:
            best = trainer.progress.best if settings.checkpoint == "best" else None
            path = checkpoint_path(trainer.checkpointer.folder, (best or trainer.progress).step)
            export_finished_run(trainer.recipe, Checkpoint.open(path))
        trainer.watchdog.gather(None)


# Each hook is called in this order.
CALLBACKS: tuple[type[Callback], ...] = (
    StopRequests,
    Profiler,
    Metrics,
    NanGuard,
    SkipGuard,
    Validation,
    FinalExport,
    EvaluationJobs,
    Checkpointing,  # after Validation has found a best step, and EvaluationJobs has claimed its own
    Previews,
)
