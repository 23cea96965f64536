"""`ds-train sample`: generates from one or several models, for typed prompts or for a source."""

import hashlib
import itertools
import json
import logging
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from ds_train.checkpoint.format import MANIFEST
from ds_train.checkpoint.pretrained import fingerprint
from ds_train.commands.inference.inputs import Inputs, Skips, SourceArgument
from ds_train.commands.inference.listing import LISTING, Line, Listing, claim_numbers, inputs_of
from ds_train.commands.inference.model import LoadedModel, ModelSpec, short_names
from ds_train.commands.inference.progress import showing_progress
from ds_train.commands.inference.workers import Workers, count_ranks
from ds_train.commands.trained import LoraChoice
from ds_train.errors import UserError
from ds_train.evaluation.jobs import Job, check_prompt, plan_jobs
from ds_train.family import EncoderUse, Family
from ds_train.generation.prompts import Case, Prompt
from ds_train.previews import Captioned, captioned, preview_prompts, prompt_image, save_grid
from ds_train.terminal import echo

logger = logging.getLogger(__name__)
_MOST_IN_A_GRID = 64
_NO_MATTER_TO_OUTPUTS = {"sample": {"batch_size", "batch_tokens"}, "data": {"max_skipped"}}


@dataclass(frozen=True)
class Request:
    """With neither texts nor a source, it asks for the recipe's previews."""

    texts: Sequence[str] = ()
    source: SourceArgument | None = None
    images: Sequence[Path] = ()
    system: str = ""
    count: int = 1

    def __post_init__(self) -> None:
        if self.source and self.texts:
            raise UserError("give --prompt or --input, and not both.")
        for text in (*self.texts, self.system):
            if re.search("[\ud800-\udfff]", text):
                raise UserError(f"--prompt, --system: {text!a} is not UTF-8 text.")


def sample(
    runs: Sequence[Path],
    request: Request,
    out: Path,
    ema: bool | None = None,
    overrides: Sequence[str] = (),
    nproc: int | None = None,
    lora: LoraChoice | None = None,
) -> None:
    overrides = [*overrides, *(request.source.overrides if request.source else ())]
    specs = [ModelSpec.open(run, overrides, ema, lora) for run in runs]
    samplers = [_Sampler(spec, specs[0], request) for spec in specs]
    if len(sizes := {each.total for each in samplers}) > 1:
        raise UserError("the models have different samples of the source. Run them one by one.")
    total, text = sizes.pop(), json.dumps([each.identity() for each in samplers])
    identity = hashlib.sha256(text.encode()).hexdigest()[:16]
    with claim_numbers(out, identity, total * len(specs), bool(request.source)) as listing:
        shown, skips = dict[int, Prompt](), list[Skips]()
        for start in range(0, total * len(specs), total):
            sampler = samplers.pop(0)  # and with the one before it go its frozen encoders
            skips.append(Skips(out / "skipped.jsonl", sampler.spec.name))
            shown |= sampler.run(listing, start, skips[-1], nproc)
        _save_grid(listing, shown, short_names(specs), total)
    for own in skips:
        own.check(total // request.count, specs[0].trained.recipe.data.max_skipped)


class _Sampler:
    """For one model. It refuses what it can before any weights are read."""

    def __init__(self, spec: ModelSpec, first: ModelSpec, request: Request) -> None:
        self.spec, self._request = spec, request
        self._family: Family[Any] = spec.open_family()
        self._images = [prompt_image(str(path), "--image") for path in request.images]
        self._inputs = request.source.open(self._family) if request.source else self._typed(first)
        if self._images and self._inputs.sources:
            raise UserError("--image: a source's samples bring their own. Leave it out.")
        self.total = len(self._inputs) * request.count
        for prompt in self._inputs.prompts:
            check_prompt(self._family, self._completed(prompt))

    def identity(self) -> list[Any]:
        """All that its outputs depend on."""
        trained, inputs, request = self.spec.trained, self._inputs, self._request
        if trained.checkpoint:  # a run that is trained anew has the same steps again
            weights = str((trained.path / MANIFEST).stat().st_mtime_ns)
        else:
            weights = fingerprint(str(trained.recipe.model.init_from))
        images = [*self._images, *(prompt.image for prompt in inputs.prompts if prompt.image)]
        return [
            *(str(trained.path.resolve()), weights, self.spec.uses_ema),
            *(trained.lora, trained.lora.location and fingerprint(trained.lora.location)),
            trained.recipe.model_dump(mode="json", exclude=_NO_MATTER_TO_OUTPUTS),
            *(request.system, request.count, inputs.limit),
            [(prompt.text, prompt.seed) for prompt in inputs.prompts],
            [(source.fingerprint, source.content) for source in inputs.sources],
            [hashlib.sha256(image.tobytes()).hexdigest() for image in images],
        ]

    def run(
        self, listing: Listing, start: int, skips: Skips, nproc: int | None
    ) -> dict[int, Prompt]:
        """Returns the first prompts, by position."""
        spec, family, request, shown = self.spec, self._family, self._request, dict[int, Prompt]()
        done = sum(listing.has(start + position) for position in range(self.total))
        resumed = f", {done:,} of {self.total:,} done already" if done else ""
        added = "".join(f", with --{flag} {value}" for flag, value in spec.lora.items())
        logger.info(f"Sampling from the {spec.kind} weights of {spec.name}{added}{resumed}")

        def remaining() -> Iterator[Job]:
            for job in plan_jobs(family, self._inputs, skips.add, request.count, self._prepared):
                if job.position < _MOST_IN_A_GRID:
                    shown[job.position] = job.case.prompt
                if not listing.has(start + job.position):
                    yield job

        typed = [self._completed(prompt) for prompt in self._inputs.prompts]
        use = EncoderUse(typed, has_other_prompts=bool(self._inputs.sources))
        num_ranks = count_ranks(nproc, self.total - done, family.recipe.sample.batch_size)
        jobs, queued = itertools.tee(remaining())
        prompts = (job.case.prompt for job in queued)
        with (
            Workers(spec, family, use, num_ranks) as workers,
            showing_progress("generated", self.total, done) as advance,
        ):
            outputs = workers.map(LoadedModel.generate, prompts, self.total - done)
            for output, job in zip(outputs, jobs, strict=True):
                head = inputs_of(job, self._image_files(job))
                tail = {"seed": job.case.prompt.seed, "checkpoint": spec.name, "weights": spec.kind}
                tail |= spec.lora
                lines = listing.add(start + job.position, head, output, tail, not request.source)
                if not request.source:
                    _echo(listing.folder, lines)
                advance(done := done + 1)
        if request.source:
            echo(f"{listing.folder / LISTING} lists {done:,} outputs of {spec.name}.")
        skips.report()
        return shown

    def _typed(self, first: ModelSpec) -> Inputs:
        if self._request.texts:
            return Inputs([Prompt(text) for text in self._request.texts])
        recipe = first.trained.recipe
        if recipe.family != self._family.recipe.family:
            raise UserError("give --prompt or --input, as the models are of different families.")
        if not (prompts := preview_prompts(recipe.sample, self._family.is_batched)):
            raise UserError("give at least one --prompt; the recipe has no sample.prompts.")
        return Inputs(prompts)

    def _completed(self, prompt: Prompt) -> Prompt:
        """A sample's own system message stays."""
        if self._images:
            prompt = prompt.with_images(self._images)
        return replace(prompt, system=prompt.system or self._request.system)

    def _prepared(self, case: Case) -> Case:
        return replace(case, prompt=self._completed(case.prompt))

    def _image_files(self, job: Job) -> list[str]:
        request = self._request
        if request.images or request.source or request.texts:
            return [str(path) for path in request.images]
        previews = self._family.recipe.sample.requests()[job.position // request.count :]
        return [each.image for each in previews[:1] if each.image]


def _echo(folder: Path, lines: Sequence[Line]) -> None:
    for line in lines:
        echo(f"{folder / line['file']}  {line['prompt']}")
        if "answer" in line:
            echo(textwrap.indent(line["answer"], "    "))


def _save_grid(listing: Listing, prompts: dict[int, Prompt], names: list[str], total: int) -> None:
    """Several models each have a column."""
    stem, shown = listing.folder / f"grid-{listing.first:04d}", list[Captioned]()
    if len(names) == 1:
        outputs = [listing.read(position) for position in prompts]
        if sum(map(len, outputs)) > 1:
            save_grid(stem, captioned([*prompts.values()], outputs))
        return
    for position, prompt in sorted(prompts.items()):
        row = [listing.read(column * total + position) for column in range(len(names))]
        for part in dict.fromkeys(itertools.chain(*row)):
            cells = [output.get(part) for output in row]
            caption = ": ".join(filter(None, [part, prompt.text]))
            if size := next((c.size for c in cells if isinstance(c, Image.Image)), None):
                blank = Image.new("RGB", size, "gainsboro")
                shown += [(caption, c if isinstance(c, Image.Image) else blank) for c in cells]
            if texts := [
                f"[{n}] {c}" for n, c in zip(names, cells, strict=True) if isinstance(c, str)
            ]:
                shown.append((caption, "\n".join(texts)))
    if shown:
        grid, _ = save_grid(stem, shown, headers=names)
        echo(f"{stem.with_suffix('.png' if grid else '.txt')} compares them.")
