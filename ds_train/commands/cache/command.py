"""Mirrors a recipe's sources. Several copies of the command may share the work."""

import json
import logging
import shlex
import shutil
import tarfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml
from filelock import FileLock, Timeout
from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress

from ds_train.checkpoint.format import Checkpoint
from ds_train.checkpoint.revisions import resolve
from ds_train.commands.cache.encoding import Encoder
from ds_train.commands.cache.mirror import Mirror
from ds_train.data.dataset import source_names
from ds_train.data.encoded import Cacher, changed_settings
from ds_train.data.index import index_job, summarize
from ds_train.data.shards import open_shards, stated_splits
from ds_train.data.source_kinds import READING_KEYS
from ds_train.data.sources import splits
from ds_train.data.sources.caching import Builders
from ds_train.data.sources.encoded import CACHE_VERSION, Header
from ds_train.data.sources.tar import TarReader
from ds_train.distributed import devices
from ds_train.errors import SourceError, UserError
from ds_train.families import load_family
from ds_train.family import EncoderUse, Family
from ds_train.files import disk_space, read_text, replacing
from ds_train.output import is_empty, not_empty
from ds_train.processes import usable_cores
from ds_train.recipe.data_schema import ALPHA, OWN_FILE
from ds_train.recipe.schema import Recipe
from ds_train.redaction import hidden_keys, redacted
from ds_train.trainer.start.damage import saved_files

logger = logging.getLogger(__name__)
_UNFINISHED = ".unfinished"  # hidden, so that no run trains on half a cache
_PLAN = "cache.json"
_CAUSES = {"version": "another format", "fp32": "another choice of --fp32", "shards": "other data"}
_MEASURED_SAMPLES = 8


def cache(recipe: Recipe, out: Path, fp32: bool = False, dry_run: bool = False) -> None:
    out = out.resolve()
    begun = _begun_plan(out)
    run = Checkpoint.find(recipe.run.path / "checkpoints")
    recipe, revisions = resolve(recipe, run, begun.get("revisions"))
    family = load_family(recipe, saved_files(recipe))
    if (cacher := family.cacher()) is None:
        raise UserError(f"this {recipe.family} recipe has no frozen encoder to cache. Just train.")
    _check_place(recipe, out)
    mirrors, settings = _mirrors(family, cacher, out), cacher.settings()
    sources = [*recipe.data.sources, *recipe.validation.sources]
    for source, name in zip(sources, source_names(sources), strict=True):
        settings |= {f"{key} of {name}": v for key, v in cacher.source_settings(source).items()}
        for reason in cacher.still_running(source):
            logger.info(f"{source.path}: in training, {reason}.")
    plan: dict[str, Any] = {"version": CACHE_VERSION, "settings": settings, "fp32": fp32}
    plan["shards"] = {f"{m.path.parent.name}/{m.path.name}": m.header.digest for m in mirrors}
    plan["contents"] = [mirror.header.content for mirror in mirrors]
    _check_plan(out, begun, plan)
    plan["revisions"] = revisions

    if missing := [mirror for mirror in mirrors if not _is_written(mirror, out)]:
        _load_encoders(family)
        encoder = Encoder(cacher, fp32, min(recipe.data.workers, usable_cores()))
        num_left = sum(mirror.shard.num_samples - mirror.written()[0] for mirror in missing)
        _log_size(num_left, mirrors, encoder, out)
        if dry_run:
            return
        with replacing(out / _PLAN) as scratch:
            scratch.write_text(json.dumps(plan, indent=2) + "\n", encoding="utf-8")
        _write(missing, num_left, encoder, out)
    elif dry_run:
        logger.info(f"All samples are in {out} already.")
        return
    with FileLock(out / ".lock"):
        if not all(_is_written(mirror, out) for mirror in mirrors):
            logger.info("Another copy of this command has the remaining shards, and will finish.")
            return
        _finish(out)
        file, text = out / "recipe.yaml", _cached_recipe(recipe, out)
        if not file.exists():  # or its user may have edited it
            with replacing(file) as scratch:
                scratch.write_text(text, "utf-8")
    size = decimal(sum(file.stat().st_size for file in out.glob("*/*.tar")))
    logger.info(
        f"The cache is complete ({size}). To use it: ds-train train {shlex.quote(str(file))}"
    )
    if read_text(file) != text:
        logger.info(
            "That recipe differs from this one, and was kept. To renew it, rename it and repeat."
        )
    elif keys := ", ".join(hidden_keys(yaml.safe_load(text))):
        logger.info(f"Add {keys} to that command, as the recipe stores no secrets.")


def _check_place(recipe: Recipe, out: Path) -> None:
    for source in (*recipe.data.sources, *recipe.validation.sources):
        # Shards below a folder would be read in place of its images, or beside its own shards.
        read = Path(source.path).resolve()
        if any(each == read or each.match(str(read)) for each in (out, *out.parents)):
            raise UserError(f"{out} lies in the source {source.path}. Choose a folder outside it.")
    # Another copy of the command may be writing the plan to its scratch file.
    if not (is_empty(out) or any(out.glob(f".{'?' * 32}-{_PLAN}")) or (out / _PLAN).exists()):
        raise not_empty(out)


def _mirrors(family: Family[Any], cacher: Cacher, out: Path) -> list[Mirror]:
    recipe, mirrors = family.recipe, []
    sources = [*recipe.data.sources, *recipe.validation.sources]
    for number, (source, name) in enumerate(zip(sources, source_names(sources), strict=True)):
        role = "training" if number < len(recipe.data.sources) else "validation"
        shards = open_shards(source, Builders(usable_cores()), family)
        if any(shard.summary.cache for shard in shards):
            raise SourceError(f"{source.path} is a cache already. Name its source.")
        splits.refuse_mixed(stated_splits(shards), source.path)
        settings = cacher.settings() | cacher.source_settings(source)
        mirrors += [
            Mirror(
                shard,
                Header(CACHE_VERSION, shard.digest, role, settings, shard.content),
                out / _UNFINISHED / _folder_name(name) / f"{place:06d}.tar",
            )
            for place, shard in enumerate(shards)
        ]
    return mirrors


def _folder_name(source_name: str) -> str:
    return source_name.replace(".", "%2E")  # so that none is hidden, or is named as a file


def _begun_plan(out: Path) -> dict[str, Any]:
    """Empty for a new cache."""
    if not (out / _PLAN).exists():
        return {}
    try:
        begun = json.loads(read_text(out / _PLAN))
        return begun | {key: begun[key] for key in _CAUSES} | {"settings": dict(begun["settings"])}
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{out / _PLAN} is damaged, or is not a cache's. Choose another folder."
        ) from None


def _check_plan(out: Path, begun: dict[str, Any], plan: dict[str, Any]) -> None:
    if not begun:
        return
    changed = changed_settings(begun["settings"], plan["settings"])
    causes = [f"other {', '.join(changed)}"] if changed else []
    causes += [cause for key, cause in _CAUSES.items() if begun[key] != plan[key]]
    if begun.get("contents", plan["contents"]) != plan["contents"]:
        causes.append("other data")
    if causes:
        raise UserError(f"{out} holds a cache with {causes[0]}. Choose another folder.")


def _is_written(mirror: Mirror, out: Path) -> bool:
    if mirror.path.exists():
        return True
    with suppress(UserError):  # a damaged shard is written again
        return not summarize(index_job(TarReader(_place_of(mirror.path, out)))).damage
    return False


def _place_of(unfinished: Path, out: Path) -> Path:
    return out / unfinished.relative_to(out / _UNFINISHED)


def _load_encoders(family: Family[Any]) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision = devices.precision_alone(family.recipe.train.precision, device)
    devices.use_precision(precision)
    family.load_encoders_for(EncoderUse(), device, devices.encoder_dtype(precision))


def _log_size(num_left: int, mirrors: Sequence[Mirror], encoder: Encoder, out: Path) -> None:
    total, estimate = sum(mirror.shard.num_samples for mirror in mirrors), 0.0
    for folder in dict.fromkeys(mirror.path.parent for mirror in mirrors):
        shards = [mirror.shard for mirror in mirrors if mirror.path.parent == folder]
        count = shards[0].num_samples
        rows = range(0, count, -(-count // _MEASURED_SAMPLES))
        files = (file for each in encoder.samples(shards[0], rows) for file in each.values())
        size = sum(len(file) + -len(file) % tarfile.BLOCKSIZE + tarfile.BLOCKSIZE for file in files)
        estimate += size / len(rows) * sum(shard.num_samples for shard in shards)
    _, free = disk_space(out)
    done = f" {total - num_left:,} are there already." if num_left < total else ""
    logger.info(f"{total:,} samples will take about {decimal(int(estimate))} in {out}.{done}")
    if estimate * num_left / total > free:
        raise UserError(f"{out}: its disk has only {decimal(free)} free. Choose another.")


def _write(mirrors: Sequence[Mirror], num_left: int, encoder: Encoder, out: Path) -> None:
    console = Console(stderr=True)
    with Progress(console=console, disable=not console.is_terminal) as progress:
        task = progress.add_task("Encoding", total=num_left)
        for number, mirror in enumerate(mirrors, start=1):
            with suppress(Timeout), FileLock(mirror.path.with_suffix(".lock"), timeout=0):
                if not _is_written(mirror, out):
                    mirror.write(encoder, lambda: progress.advance(task))
                    if not console.is_terminal:
                        logger.info(f"Wrote shard {number:,} of {len(mirrors):,}")


def _finish(out: Path) -> None:
    for folder in {file.parent for file in (out / _UNFINISHED).glob("*/*.tar")}:
        if (place := _place_of(folder, out)).exists():  # some of its shards were deleted or damaged
            for file in folder.glob("*.tar"):
                file.replace(place / file.name)
        else:
            for lock in folder.glob("*.lock"):
                lock.unlink()
            folder.replace(place)
    shutil.rmtree(out / _UNFINISHED, ignore_errors=True)


def _cached_recipe(recipe: Recipe, out: Path) -> str:
    values = recipe.model_dump(mode="json")
    sources = [*values["data"]["sources"], *values["validation"]["sources"]]
    names = source_names([*recipe.data.sources, *recipe.validation.sources])
    for source, name in zip(sources, names, strict=True):
        for key in (*READING_KEYS, "limit"):
            del source[key]
        if source.get("mask") not in (None, ALPHA):
            source["mask"] = OWN_FILE
        source |= {"path": str(out / _folder_name(name)), "name": name}
    return yaml.safe_dump(redacted(values), sort_keys=False, allow_unicode=True)
