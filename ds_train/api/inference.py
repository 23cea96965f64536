"""`ds_train.load` and `ds_train.evaluate`."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

from PIL.Image import Image

from ds_train.commands.inference import evaluate as command
from ds_train.commands.inference.inputs import SourceArgument
from ds_train.commands.inference.model import LoadedModel, ModelSpec, default_device
from ds_train.commands.trained import LoraChoice
from ds_train.data.records.images import upright_rgb
from ds_train.data.records.questions import question_in
from ds_train.errors import SkipSample, UserError, suggest
from ds_train.evaluation.jobs import check_prompt, plan_jobs
from ds_train.family import EncoderUse
from ds_train.generation.prompts import Output, Prompt
from ds_train.previews import prompt_image
from ds_train.recipe.family_schema import ChatSection
from ds_train.terminal import logging_to_terminal

Location = str | os.PathLike[str]
Given = str | Mapping[str, Any]
_KEYS = ("prompt", "system", "image", "images", "messages", "tools", "seed")


class Model:
    """Trained weights on this process's device."""

    def __init__(self, spec: ModelSpec) -> None:
        use = EncoderUse(has_other_prompts=True)
        self._loaded = LoadedModel(spec, spec.open_family(), use, default_device())
        self.checkpoint = spec.trained.path

    def __repr__(self) -> str:
        return f"Model({str(self.checkpoint)!r})"

    @overload
    def generate(self, prompts: Given, seed: int | None = None) -> Output: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompts: Iterable[Given], seed: int | None = None) -> list[Output]: ...
    def generate(self, prompts: Any, seed: int | None = None) -> Any:
        """A text or an image for each prompt, or for the one prompt.

        A prompt is a text, or a dict of `prompt` or `messages`, and any of `system`, `image`,
        `images`, `tools` and `seed`.
        """
        if isinstance(prompts, str | Mapping):
            return self.generate([prompts], seed)[0]
        family, read = self._loaded.family, [_read_prompt(each) for each in prompts]
        for prompt in read:
            check_prompt(family, prompt)
        jobs = plan_jobs(family, read, on_skip=lambda _: None, seed=seed)
        outputs = self._loaded.generate(job.case.prompt for job in jobs)
        return [str(each) if isinstance(each, str) else each for each in outputs]


def load(
    run: Location,
    *overrides: str,
    ema: bool | None = None,
    lora: Location | None = None,
    strength: float = 1.0,
) -> Model:
    """A run, a checkpoint, an export or a published model. By default, its EMA if it has one."""
    choice = LoraChoice(str(Path(lora).expanduser()) if lora else None, strength)
    return Model(ModelSpec.open(Path(run).expanduser(), overrides, ema, choice))


def evaluate(
    run: Location | Sequence[Location],
    source: Location | Mapping[str, Any],
    *overrides: str,
    metrics: command.Metric | Sequence[command.Metric] = (),
    limit: int | None = None,
    out: Location | None = None,
    ema: bool | None = None,
    nproc: int = 1,
) -> Any:
    """`ds-train eval`, whose JSON it returns. A metric may also be a function itself."""
    is_one = isinstance(run, str | os.PathLike)
    runs: Any = [run] if is_one else run
    text = (
        json.dumps(source, default=os.fspath) if isinstance(source, Mapping) else os.fspath(source)
    )
    with logging_to_terminal():
        results = command.evaluate(
            [Path(each).expanduser() for each in runs],
            SourceArgument(text, limit=limit),
            [metrics] if isinstance(metrics, str) or callable(metrics) else metrics,
            Path(out) if out else None,
            ema,
            overrides,
            nproc,
        )
    return results[0] if is_one else results


def _read_prompt(given: Given) -> Prompt:
    if isinstance(given, str):
        return Prompt(given)
    if not isinstance(given, Mapping):
        raise UserError("a prompt is a text or a dict. Give a conversation as {'messages': [...]}.")
    if unknown := [key for key in given if key not in _KEYS]:
        raise UserError(f"a prompt has no key '{unknown[0]}'. {suggest(unknown[0], _KEYS)}")
    if "prompt" in given and "messages" in given:
        raise UserError("a prompt has both 'prompt' and 'messages'. Make the first a message.")
    listed = given.get("images", [])
    images = [
        upright_rgb(each) if isinstance(each, Image) else prompt_image(os.fspath(each), "image")
        for each in [
            given.get("image"),
            *(listed if isinstance(listed, list | tuple) else [listed]),
        ]
        if each is not None
    ]
    if given.keys().isdisjoint(["messages", "tools"]):
        text, system = given.get("prompt", ""), given.get("system") or ""
        return Prompt(text, system=system, seed=given.get("seed")).with_images(images)
    record = {key: given[key] for key in ("prompt", "system", "messages", "tools") if key in given}
    try:
        question = question_in(record, {}, ChatSection(), len(images))
    except SkipSample as reason:
        raise UserError(f"a prompt cannot be used: {reason}.") from None
    return replace(Prompt.of(question.messages, images), seed=given.get("seed"))
