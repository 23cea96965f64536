"""The source that a command is given, and what it skips of that."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ds_train.data.dataset import (
    IndexedSource,
    open_source,
    open_sources,
    open_validation_sources,
    source_names,
    visits_in_order,
)
from ds_train.data.kohya.sources import subsets_of
from ds_train.data.samples import Skipped, Visit
from ds_train.data.shards import stated_splits
from ds_train.data.source_kinds import check_source, locate
from ds_train.data.sources import splits
from ds_train.data.sources.caching import Builders
from ds_train.errors import SourceError, UserError
from ds_train.family import Family, Prompt
from ds_train.files import read_text
from ds_train.processes import usable_cores
from ds_train.recipe.data_schema import Source
from ds_train.recipe.parsing import parse_yaml

logger = logging.getLogger(__name__)
_NAME_A_SPLIT = "Name one, as with --split test."


@dataclass(frozen=True)
class Inputs:
    """Prompts, or else the samples of sources."""

    prompts: Sequence[Prompt] = ()
    sources: Sequence[IndexedSource] = ()
    limit: int | None = None
    """For each source."""

    def __iter__(self) -> Iterator[Prompt | Visit]:
        yield from self.prompts
        yield from self.visits()

    def __len__(self) -> int:
        sizes = (source.num_samples for source in self.sources)
        return len(self.prompts) + sum(min(size, self.limit or size) for size in sizes)

    def visits(self) -> Iterator[Visit]:
        return visits_in_order(self.sources, self.limit)


@dataclass(frozen=True)
class SourceArgument:
    text: str
    """A path, a source's keys in YAML, a .txt file of prompts, or `validation`."""
    split: str | None = None
    config: str | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        if (self.split or self.config) and (self._is_prompts or self._is_the_runs):
            raise UserError(f"--split, --config: {self.text} has none. Leave them out.")

    @property
    def overrides(self) -> list[str]:
        """As a validation source, it has the keys that the family gives those."""
        if self._is_prompts or self._is_the_runs:
            return []
        is_mapping = re.match(r"""\s*\{(.*[\s,])?["']?path["']?\s*:""", self.text, re.DOTALL)
        keys = parse_yaml(self.text, "the source").value if is_mapping else {"path": self.text}
        keys |= {key: value for key in ("split", "config") if (value := getattr(self, key))}
        return [f"validation.sources={json.dumps([keys], ensure_ascii=False)}"]

    def open(self, family: Family[Any]) -> Inputs:
        if self._is_prompts:
            if "\0" in (text := read_text(Path(self.text))):  # as UTF-16 without its mark has
                raise UserError(f"{self.text}: this is not UTF-8 text. Save it as UTF-8.")
            lines = filter(None, map(str.strip, text.split("\n")))
            if not (prompts := [Prompt(line) for line in lines][: self.limit]):
                raise UserError(f"{self.text} holds no prompts. Write one on each line.")
            return Inputs(prompts)
        try:
            return Inputs(sources=self._sources(family), limit=self.limit)
        except SourceError as error:
            raise UserError(error.problem.replace(splits.FIX, _NAME_A_SPLIT)) from None

    @property
    def _is_prompts(self) -> bool:
        return self.text.lower().endswith(".txt")

    @property
    def _is_the_runs(self) -> bool:
        return self.text == "validation" and not Path(self.text).exists()

    def _sources(self, family: Family[Any]) -> list[IndexedSource]:
        recipe, builders = family.recipe, Builders(usable_cores())
        if self._is_the_runs:
            if not recipe.has_validation_data:
                raise SourceError("the run has no validation set. Name a source.")
            holds_out = any(source.holdout for source in recipe.data.sources)
            training = open_sources(recipe.data, builders, family) if holds_out else []
            return open_validation_sources(recipe, training, builders, family)
        (source,) = recipe.validation.sources
        subsets = subsets_of(source, recipe)
        named = zip(subsets, source_names(subsets), strict=True)
        return [self._opened(subset, name, family, builders) for subset, name in named]

    def _opened(
        self, source: Source, name: str, family: Family[Any], builders: Builders
    ) -> IndexedSource:
        check_source(source)
        has_own_splits = locate(source).has_own_splits
        if source.split is None and has_own_splits:  # it would be `train`
            raise SourceError(f"{source.path} is a dataset with splits. {_NAME_A_SPLIT}")
        chooses_rows = family.row_filter(source) or (source.split and not has_own_splits)
        if self.limit and not chooses_rows:  # so that the later shards are not even indexed
            source = source.model_copy(
                update={"limit": min(self.limit, source.limit or self.limit)}
            )
        opened = open_source(source, name, builders, family)
        splits.refuse_mixed(stated_splits(opened.shards), source.path)
        return opened


@dataclass
class Skips:
    """Of one model's inputs."""

    file: Path
    checkpoint: str
    found: dict[Skipped, None] = field(default_factory=dict)

    def add(self, skip: Skipped) -> None:
        self.found[skip] = None

    def report(self) -> None:
        """Adds them to the file, unless an earlier start has."""
        if not self.found:
            return
        listed = set(read_text(self.file).split("\n")) if self.file.exists() else set()
        lines = [json.dumps(s.as_line() | {"checkpoint": self.checkpoint}) for s in self.found]
        with self.file.open("a") as file:
            file.writelines(f"{line}\n" for line in lines if line not in listed)
        first = next(iter(self.found))
        logger.warning(f"Skipped {len(self.found):,}, named in {self.file}. The first is {first}.")

    def check(self, total: int, max_skipped: float) -> None:
        if (faulty := sum(skip.is_faulty for skip in self.found)) > max_skipped * total:
            raise UserError(
                f"{faulty:,} of {total:,} samples were skipped, more than data.max_skipped "
                f"({max_skipped:g}). Fix the data, or add data.max_skipped=1 to accept that."
            )
