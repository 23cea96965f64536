"""The `ds-train` commands. Each imports what it needs, so that help and mistakes come at once."""

import json
import math
import os
import re
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, CallbackParam, Option

from ds_train.commands.shards.command import Lines, pack
from ds_train.errors import UserError, without_traceback
from ds_train.files import read_text
from ds_train.processes import importing, set_default_environment
from ds_train.recipe.names import RECIPES, ZERO_CONFIGS
from ds_train.terminal import echo, log_to_terminal, printable_line

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Overrides = Annotated[
    list[str] | None,
    Argument(metavar="[KEY=VALUE]...", help="Dotted recipe keys, with YAML values."),
]
Ema = Annotated[
    bool | None, Option("--ema/--raw", help="By default the EMA weights, if there are any.")
]
Lora = Annotated[
    str | None,
    Option(metavar="ADAPTER", help="Add an adapter of peft, diffusers, kohya, ComfyUI or a run."),
]
Strength = Annotated[float, Option(help="Scales that adapter, or else a LoRA run's own.")]
Ranks = Annotated[
    int | None, Option(min=1, help="Ranks, each with the whole model. By default one per GPU.")
]
Split = Annotated[str | None, Option(help="The source's split.")]
Config = Annotated[str | None, Option(help="The source's config.")]
Limit = Annotated[int | None, Option(min=1, help="Take only the source's first samples.")]
_RUNS = "Run folders, checkpoints or published models."


def _without_overrides(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The others, of which the first is always one, and the overrides."""
    overrides = [a for a in arguments[1:] if re.match(r"[\w.-]*\s*=", a) and not os.path.exists(a)]  # noqa: PTH110 (it may be too long for a path)
    return [arguments[0], *(a for a in arguments[1:] if a not in overrides)], overrides


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        echo(f"ds-train {metadata.version('ds_train')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train image and language models with DeepSpeed ZeRO, from YAML recipes."""


@app.command()
def train(
    recipe: Annotated[str, Argument(help="A YAML file, or a name from 'ds-train list'.")],
    overrides: Overrides = None,
    nproc: Annotated[
        int | None, Option(min=1, help="Ranks to start. By default one per GPU, or one on the CPU.")
    ] = None,
) -> None:
    """Train on this machine. The same command resumes the run."""
    from ds_train.commands.train.command import run_rank
    from ds_train.commands.train.preflight import preflight
    from ds_train.distributed.launch import is_launched, run_ranks

    overrides = overrides or []
    checked_recipe, zero = preflight(recipe, overrides)
    if is_launched():
        nproc = 1
    elif nproc is None:
        with importing():
            import torch

        nproc = max(torch.cuda.device_count(), 1)
    if nproc == 1:
        run_rank(checked_recipe, zero, recipe)
    else:
        raise typer.Exit(run_ranks(nproc, [f"--recipe={recipe}", *overrides]))


def _amount(help: str) -> Any:
    def finite(option: CallbackParam, value: float | None) -> float | None:
        if value is not None and not math.isfinite(value):
            raise UserError(f"{option.opts[0]} takes a number, such as 24.")
        return value

    return Option(min=0.001, callback=finite, help=help)


@app.command()
def check(
    recipe: Annotated[str, Argument(help="A YAML file, or a name from 'ds-train list'.")],
    overrides: Overrides = None,
    gpus: Annotated[
        int | None,
        Option(min=1, max=4096, help="GPUs to plan for. By default this machine's, or 1."),
    ] = None,
    gpu_memory: Annotated[
        float | None, _amount("GiB of each. By default this machine's, or 80.")
    ] = None,
    gpus_per_host: Annotated[int, Option(min=1, max=4096, help="The most in one host.")] = 8,
    host_memory: Annotated[
        float | None, _amount("GiB of each host. By default this machine's.")
    ] = None,
    gpu_link: Annotated[float, _amount("GB/s from a GPU to the others of its host.")] = 450,
    network: Annotated[float, _amount("GB/s from a host to the others, for each GPU.")] = 50,
    pcie: Annotated[float, _amount("GB/s from a GPU to its host's memory.")] = 64,
    samples: Annotated[int, Option(min=0, max=500, help="How many the page shows.")] = 24,
    decode: Annotated[
        int, Option(min=0, help="How many samples to read in full, to find the broken ones.")
    ] = 1000,
    out: Annotated[
        Path | None, Option(help="The page. By default, check.html in the run folder.")
    ] = None,
    show_recipe: Annotated[
        bool, Option("--show-recipe", help="Also print the recipe, with every default.")
    ] = False,
) -> None:
    """Report on a recipe's model, data, memory and speed, without loading weights."""
    from ds_train.commands.train.preflight import preflight

    checked_recipe, zero = preflight(recipe, overrides or [])
    from ds_train.commands.check.command import check as report
    from ds_train.distributed.layout.hardware import Hardware, Links

    hosts = {"slots": gpus_per_host, "host_gib": host_memory}
    hardware = Hardware.described(gpus, gpu_memory, links=Links(gpu_link, network, pcie), **hosts)
    report(checked_recipe, zero, hardware, samples, decode, out, show_recipe)


@app.command()
def cache(
    recipe: Annotated[str, Argument(help="A YAML file, or a name from 'ds-train list'.")],
    out: Annotated[Path, Argument(help="A new folder, or an unfinished cache.")],
    overrides: Overrides = None,
    fp32: Annotated[bool, Option("--fp32", help="Twice the size, without rounding.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only print how large it will be.")] = False,
) -> None:
    """Store the frozen encoders' outputs as shards. Start it again to resume."""
    from ds_train.commands.train.preflight import preflight

    checked_recipe, _ = preflight(recipe, overrides or [])
    from ds_train.commands.cache.command import cache as write

    write(checked_recipe, out, fp32, dry_run)


@app.command("list")
def list_bundled() -> None:
    """Show the bundled recipes and ZeRO configs."""
    echo(f"Recipes, in {RECIPES.folder}:")
    for name, path in RECIPES.files().items():
        echo(f"  {name:<22}{read_text(path).splitlines()[0].removeprefix('# ')}")
    echo(f"\nZeRO configs, for deepspeed=NAME, in {ZERO_CONFIGS.folder}:")
    for name in ZERO_CONFIGS.files():
        echo(f"  {name}")
    echo("deepspeed=auto chooses among them.")


@app.command()
def schema(
    family: Annotated[str, Argument(help="A bundled family's name, or module:attribute.")],
) -> None:
    """Print a family's recipe keys as JSON Schema, for an editor."""
    from ds_train.commands.schema import editor_schema

    echo(json.dumps(editor_schema(family), indent=1))


@app.command()
def shards(
    source: Annotated[Path, Argument(help="A folder of images, a list or table, or META.")],
    out: Annotated[Path, Argument(help="A new or empty folder for the shards.")],
    lines: Annotated[
        Lines, Option(help="A .txt file's caption: all of it, its first line, or each line.")
    ] = Lines.WHOLE,
    caption_key: Annotated[str | None, Option(help="The JSON key that holds the captions.")] = None,
    root: Annotated[
        Path | None, Option(help="Where a list's image paths start. By default, beside the list.")
    ] = None,
    shard_samples: Annotated[int, Option(min=1, help="The most samples in one shard.")] = 1000,
    encoding: Annotated[str | None, Option(help="Of the .txt files. By default, UTF-8.")] = None,
    layout: Annotated[
        str, Option(help="Where a folder's captions are: files, metadata, folders or pairs.")
    ] = "auto",
    split: Annotated[
        str | None, Option(help="Which to pack: train, validation, test or all.")
    ] = None,
    workers: Annotated[int | None, Option(min=1, help="By default, one for each core.")] = None,
) -> None:
    """Pack images and their captions into WebDataset shards."""
    report = pack(
        source,
        out,
        root=root,
        lines=lines,
        caption_key=caption_key,
        shard_samples=shard_samples,
        encoding=encoding,
        layout=layout,
        split=split,
        workers=workers,
    )
    if report.layout not in (None, "files"):
        echo(f"Read {source} with --layout {report.layout}.")
    echo(f"Packed {report.num_packed:,} samples into {report.num_shards:,} shard(s) in {out}.")
    if report.skipped:
        echo(f"Skipped {len(report.skipped):,}, named in {out / 'skipped.jsonl'}. The first:")
        for skip in report.skipped[:3]:
            echo(printable_line(f"  {skip['name']}: {skip['reason']}"))
    if report.num_blank:
        echo(f"{report.num_blank:,} of the packed samples have a blank caption.")
    if report.num_multiline:
        echo(
            f"{report.num_multiline:,} caption files have several lines, each file kept as one "
            "caption. If that is wrong, pack again with --lines first or --lines each."
        )


@app.command()
def sample(
    arguments: Annotated[
        list[str],
        Argument(metavar="RUN... [KEY=VALUE]...", help=f"{_RUNS} Several are compared in a grid."),
    ],
    prompt: Annotated[
        list[str] | None, Option(help="Repeat it for more. By default, sample.prompts.")
    ] = None,
    source: Annotated[
        str | None,
        Option("--input", metavar="SOURCE", help="Any source, or a .txt file of prompts."),
    ] = None,
    split: Split = None,
    config: Config = None,
    limit: Limit = None,
    image: Annotated[
        list[Path] | None, Option(help="An input of each prompt. Repeat it for more.")
    ] = None,
    system: Annotated[str, Option(help="For the prompts that have no system message.")] = "",
    count: Annotated[int, Option(min=1, max=10_000, help="Outputs for each prompt.")] = 1,
    out: Annotated[Path, Option(help="The folder to add the outputs to.")] = Path("samples"),
    ema: Ema = None,
    lora: Lora = None,
    strength: Strength = 1.0,
    nproc: Ranks = None,
    think: Annotated[bool, Option("--think", help="Short for sample.think=true.")] = False,
    seed: Annotated[int | None, Option(help="Short for sample.seed.")] = None,
    size: Annotated[str | None, Option(help="Short for sample.size, such as 1344x768.")] = None,
    steps: Annotated[int | None, Option(help="Short for sample.steps.")] = None,
    solver: Annotated[str | None, Option(help="Short for sample.solver.")] = None,
    guidance: Annotated[float | None, Option(help="Short for sample.guidance.")] = None,
    negative_prompt: Annotated[str | None, Option(help="Short for sample.negative_prompt.")] = None,
    task: Annotated[str | None, Option(help="Short for sample.task: draw, edit or answer.")] = None,
    target: Annotated[
        list[str] | None, Option(help="A modality to generate. Repeat it for a chain.")
    ] = None,
) -> None:
    """Generate from a run. Every key of the recipe's sample section can be overridden."""
    runs, overrides = _without_overrides(arguments)
    if not source and (split or config or limit):
        raise UserError("--split, --config and --limit are for --input. Leave them out.")
    from ds_train.commands.inference import sample as command
    from ds_train.commands.inference.inputs import SourceArgument
    from ds_train.commands.trained import LoraChoice

    flags: dict[str, object] = {
        "seed": seed,
        "size": size,
        "steps": steps,
        "solver": solver,
        "guidance": guidance,
    }
    flags |= {"negative_prompt": negative_prompt, "task": task, "targets": target}
    flags |= {"think": think or None}
    from_flags = [
        f"sample.{key}={json.dumps(value, ensure_ascii=False)}"
        for key, value in flags.items()
        if value is not None
    ]
    # An image alone can be asked for its depth.
    texts = prompt or ([""] if target and not source else [])
    given = SourceArgument(source, split, config, limit) if source else None
    request = command.Request(texts, given, image or (), system, count)
    overrides, choice = [*overrides, *from_flags], LoraChoice(lora, strength)
    command.sample([*map(Path, runs)], request, out, ema, overrides, nproc, choice)


@app.command("eval")
def evaluate(
    arguments: Annotated[
        list[str],
        Argument(
            metavar="RUN... SOURCE [KEY=VALUE]...",
            help=f"{_RUNS} Then any source, or 'validation' for the run's own set.",
        ),
    ],
    metric: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="loss, exact, number, choice, clip, generated or module:function. Repeat it for "
            "more. By default, one that suits the source.",
        ),
    ] = None,
    split: Split = None,
    config: Config = None,
    limit: Limit = None,
    json_file: Annotated[
        Path | None, Option("--json", dir_okay=False, help="Also write the results here.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="A new folder for the predictions. By default, in evals/.")
    ] = None,
    clip_model: Annotated[str | None, Option(help="Short for validation.clip_model.")] = None,
    ema: Ema = None,
    nproc: Ranks = None,
) -> None:
    """Score runs or published models on a source, and write each prediction."""
    (*runs, source), overrides = _without_overrides(arguments)
    if not runs:
        raise UserError("name a run and a source, as in: ds-train eval runs/mine test.jsonl")
    if clip_model:
        overrides.append(f"validation.clip_model={json.dumps(clip_model, ensure_ascii=False)}")
    from ds_train.commands.inference import evaluate as command
    from ds_train.commands.inference.inputs import SourceArgument

    given = SourceArgument(source, split, config, limit)
    results = command.evaluate([*map(Path, runs)], given, metric or (), out, ema, overrides, nproc)
    if json_file:
        command.write_results(json_file, results, len(runs))


@app.command()
def export(
    run: Annotated[Path, Argument(help="A run folder, a checkpoint, or a published model.")],
    out: Annotated[Path, Argument(help="A new or empty folder, or a new .safetensors file.")],
    overrides: Overrides = None,
    format: Annotated[
        str | None,
        Option(
            help="upstream, diffusers, transformers or comfyui. By default upstream, or for a "
            "file comfyui."
        ),
    ] = None,
    ema: Ema = None,
    lora: Lora = None,
    strength: Strength = 1.0,
    adapter: Annotated[
        bool, Option("--adapter/--merge", help="A LoRA run's adapters alone, or merged.")
    ] = False,
    dtype: Annotated[str, Option(help="fp32, bf16 or fp16.")] = "fp32",
    average: Annotated[
        str | None, Option(metavar="last:K|best:K", help="Write the mean of K checkpoints.")
    ] = None,
    push: Annotated[str | None, Option(help="Also upload to this Hub repository.")] = None,
    public: Annotated[
        bool, Option("--public", help="Make a new repository public, or push to one that is.")
    ] = False,
) -> None:
    """Write weights for other tools, on the CPU. It also converts a published model."""
    from ds_train.recipe.option_schema import ExportSection
    from ds_train.recipe.validation import validate

    if public and not push:
        raise UserError("--public is for an upload. Add --push OWNER/NAME, or leave it out.")
    flags = {"ema": ema, "adapter": adapter, "dtype": dtype, "push": push, "public": public}
    flags |= {"format": format} if format else {}
    settings = validate(ExportSection, flags, lambda _: "command line")
    from ds_train.commands.export.command import export as write
    from ds_train.commands.trained import LoraChoice

    write(run, out, settings, overrides or [], average, LoraChoice(lora, strength))


def main() -> None:
    set_default_environment()
    log_to_terminal()
    with without_traceback():
        app(prog_name="ds-train")
