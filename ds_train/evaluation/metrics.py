"""Scores of a model's outputs, and their means."""

import inspect
import math
import numbers
import pkgutil
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from ds_train.errors import FilteredOut, SkipSample, UserError, first_line, suggest
from ds_train.evaluation import answers
from ds_train.generation.prompts import Case, Output
from ds_train.previews import parts_of
from ds_train.processes import look_in_working_folder
from ds_train.recipe.schema import METRICS

Scores = dict[str, float]
"""Of one output, by name. A score that is right or wrong is a bool."""
Function = Callable[..., Any]
"""A user's metric: `function(prediction, reference)`, optionally with the parameter `prompt`."""

_JUDGES: dict[str, Callable[[str, str, Sequence[str]], bool]] = {
    "exact": lambda prediction, reference, _: answers.is_exact(prediction, reference),
    "number": lambda prediction, reference, _: answers.has_the_number(prediction, reference),
    "choice": answers.has_the_option,
}


def resolve_metric(
    metric: str | Function, key: str, others: Sequence[str] = ()
) -> tuple[str, Function | None]:
    """Its name, and its function unless it is bundled. `others` are names that the caller knows."""
    if callable(metric):
        return getattr(metric, "__name__", type(metric).__name__), metric
    if metric in METRICS:
        return metric, None
    if ":" not in metric:
        raise UserError(
            f"{key}: there is no metric '{metric}'. {suggest(metric, [*METRICS, *others])} "
            "For your own, write module:function."
        )
    look_in_working_folder()
    try:
        function = pkgutil.resolve_name(metric)
        inspect.signature(function).bind(None, None, **_extras(function, ""))
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(
            f"{key}: {metric} is not a function of (prediction, reference): {first_line(error)}."
        ) from None
    return metric, function


class Scorer:
    def __init__(
        self, metrics: Sequence[str | Function], key: str, clip_model: str, device: torch.device
    ) -> None:
        self._metrics, self._key = dict(resolve_metric(each, key) for each in metrics), key
        self.names, self._clip = list(self._metrics), None
        if "clip" in metrics:
            from ds_train.evaluation.clip import ClipScore

            self._clip = ClipScore(clip_model, device)

    def checked(self, case: Case) -> Case:
        """Raises `SkipSample` if no metric could score it, before any time is spent."""
        reasons = list[SkipSample]()
        for name, function in self._metrics.items():
            if function or name == "clip":
                return case
            try:
                _judge(name, case, "")
                return case
            except SkipSample as reason:
                reasons.append(reason)
        raise reasons[0]

    def score(self, case: Case, output: Output) -> Scores:
        """Each metric takes what it can. Of an output's parts, the last is the result."""
        scores, (*_, result) = Scores(), parts_of(output).values()
        for name, function in self._metrics.items():
            if function:
                value = function(output, case.reference, **_extras(function, case.prompt.text))
                scores |= self._named(name, value)
            elif name == "clip":
                if self._clip and isinstance(result, Image):
                    scores[name] = self._clip(case.prompt.text, result)
            elif isinstance(result, str):
                try:
                    scores[name] = _judge(name, case, result)
                except SkipSample:
                    continue
        return scores

    def _named(self, name: str, value: Any) -> Scores:
        if isinstance(value, Mapping):
            each = (self._named(f"{name}/{key}", inner) for key, inner in value.items())
            return {key: inner for scores in each for key, inner in scores.items()}
        if isinstance(value, np.generic | np.ndarray | torch.Tensor) and not value.ndim:
            value = value.item()
        if value is None:
            return {}
        if not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise UserError(
                f"{self._key}: {name} gave {value!r:.60}. Return a bool, a finite number, a dict "
                "of those, or None to leave a sample out."
            )
        return {name: value if isinstance(value, bool) else float(value)}


def summarize(scored: Iterable[Scores], order: Sequence[str] = ()) -> dict[str, float]:
    """Each score's mean and standard error, and its count where some samples lack it.

    The first that is right or wrong, going by `order`, is also given as `accuracy`.
    """
    values, total = defaultdict[str, list[float]](list), 0
    for scores in scored:
        total += 1
        for name, value in scores.items():
            values[name].append(value)
    ranks = {name: rank for rank, name in enumerate(order)}
    names = sorted(values, key=lambda name: ranks.get(name.partition("/")[0], len(ranks)))
    verdicts = [name for name in names if all(isinstance(each, bool) for each in values[name])]
    columns = {"accuracy": values[verdicts[0]]} if verdicts else {}
    columns |= {name: values[name] for name in names}
    line = dict[str, float]()
    for name, own in columns.items():
        line[name] = statistics.fmean(own)
        if len(own) > 1:
            line[f"{name}_stderr"] = statistics.stdev(map(float, own)) / math.sqrt(len(own))
        if len(own) < total:
            line[f"{name}_samples"] = len(own)
    return line


def _judge(name: str, case: Case, prediction: str) -> bool:
    if case.reference is None:
        raise FilteredOut("it has no answer to compare with")
    answer, expected = (text.rpartition("</think>")[2] for text in (prediction, case.reference))
    return _JUDGES[name](answer, expected, case.options)


def _extras(function: Function, prompt: str) -> dict[str, str]:
    return {"prompt": prompt} if "prompt" in inspect.signature(function).parameters else {}
