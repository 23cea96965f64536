"""Preference tuning for any family: a sample is a pair, of which the family sees two samples."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from ds_train.data.index import Measurer
from ds_train.data.preferences import sides, visits_of_sides
from ds_train.data.records.columns import SIDES
from ds_train.data.records.images import ranked_images
from ds_train.data.samples import Cost, Sample, Visit
from ds_train.errors import SkipSample, UserError
from ds_train.families.preview import heading
from ds_train.family import Family, Losses, Shown
from ds_train.nn.reference import as_reference
from ds_train.objectives.preference import rank_pairs, rewards
from ds_train.recipe.data_schema import Source

LOSS, MARGIN, ACCURACY = "preference", "preference/margin", "preference/accuracy"


class Pairs(NamedTuple):
    batch: Any
    """The family's own, with each chosen sample before its rejected one."""
    counts: dict[str, float]


@dataclass(frozen=True)
class PairMeasurer:
    measurer: Measurer
    max_pixels: int
    ranks_answers: bool

    @property
    def picture_columns(self) -> tuple[str, ...]:
        return self.measurer.picture_columns

    def measure_key(self) -> str:
        return json.dumps(
            ["pairs 1", self.measurer.measure_key(), self.max_pixels, self.ranks_answers]
        )

    def measure(self, sample: Sample) -> Sequence[int]:
        """The number of the chosen side's measures, those, and the rejected side's."""
        both = sides(sample, self.max_pixels)
        if not (self.ranks_answers or ranked_images(sample.visit.members)):
            raise SkipSample("its 'chosen' and 'rejected' are texts, where images are generated")
        chosen, rejected = map(self.measurer.measure, both)
        return len(chosen), *chosen, *rejected


class PreferenceFamily(Family[Any]):
    """All that it does not define is the family's."""

    def __init__(self, family: Family[Any]) -> None:
        super().__init__(recipe := family.recipe)
        self._family, self._settings = family, recipe.preference
        self._objectives, self._max_pixels = family.preference_terms(), recipe.data.max_pixels
        if not (self._objectives and recipe.weighs_samples):
            raise UserError(
                f"preference: the family {recipe.family} needs weighs_samples in its recipe, and "
                "the method preference_terms."
            )
        for name in vars(Family).keys() - vars(PreferenceFamily).keys():
            if not name.startswith("_"):
                setattr(self, name, getattr(family, name))

    def implements(self, name: str) -> bool:
        return self._family.implements(name)

    @property
    def has_costly_encoders(self) -> bool:
        return self._family.has_costly_encoders

    def build_model(self) -> nn.Module:
        return self._family.build_model()

    def initial_value(self, name: str, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
        return self._family.initial_value(name, shape, rng)

    def measurer_for(self, source: Source) -> PairMeasurer:
        family = self._family
        return PairMeasurer(
            family.measurer_for(source), self._max_pixels, family.answers_in(source)
        )

    def splitter(self) -> None:
        return None

    def cacher(self) -> NoReturn:
        raise UserError("preference: a cache holds no pairs. Train on the source itself.")

    def cost(self, visit: Visit) -> Cost:
        visits = _with_measures(visits_of_sides(visit, self._max_pixels))
        chosen, rejected = map(self._family.cost, visits)
        return chosen._replace(
            tokens=chosen.tokens + rejected.tokens,
            work=chosen.work + rejected.work,
            group=f"pairs ({chosen.group})" if chosen.group else "pairs",
            tiles=chosen.tiles + rejected.tiles,
        )

    def remarks(self, sample: Sample) -> Sequence[str]:
        return self._family.remarks(self._sides(sample)[0])

    def encode(self, sample: Sample) -> list[Any]:
        return [*map(self._family.encode, self._sides(sample))]

    def show(self, sample: Sample, encoded: list[Any]) -> Sequence[Shown] | None:
        shown = list[Shown]()
        for name, side, own in zip(SIDES, self._sides(sample), encoded, strict=True):
            if (parts := self._family.show(side, own)) is None:
                return None
            shown += [heading(name), *(p for p in parts if not (p.is_common and shown))]
        return shown

    def collate(self, samples: Sequence[Sequence[Any]]) -> Pairs:
        family = self._family
        counts: dict[str, float] = dict.fromkeys((LOSS, MARGIN, ACCURACY), len(samples))
        if self._settings.supervised_weight:
            counts |= family.counts(family.collate([chosen for chosen, _ in samples]))
        return Pairs(family.collate([side for pair in samples for side in pair]), counts)

    def counts(self, batch: Pairs) -> Mapping[str, float]:
        return batch.counts

    def flops(self, batch: Pairs) -> float:
        """The reference's forward pass adds a third."""
        return self._family.flops(batch.batch) * 4 / 3

    def samples_of_rows(self, batch: Pairs) -> Mapping[str, Tensor]:
        return {key: of // 2 for key, of in self._family.samples_of_rows(batch.batch).items()}

    def prepare(self, batch: Pairs) -> Pairs:
        return batch._replace(batch=self._family.prepare(batch.batch))

    def losses(self, model: nn.Module, inputs: Pairs) -> Losses:
        with as_reference(model):
            reference = self._family.losses(model, inputs.batch).per_sample
        policy = self._family.losses(model, inputs.batch).per_sample
        ranking = rank_pairs(rewards(policy, reference, self._objectives, self._settings))
        # Every output must reach a sum, also those of terms that rank nothing.
        loss = ranking.loss + 0 * sum(values[0].sum() for values in policy.values())
        of_pairs = {LOSS: loss, MARGIN: ranking.margin, ACCURACY: ranking.is_right}
        per_pair = {name: torch.stack([v, torch.ones_like(v)]) for name, v in of_pairs.items()}
        if self._settings.supervised_weight:
            per_pair |= {term: values[:, 0::2] for term, values in policy.items()}
        return Losses({name: each[0].sum() for name, each in per_pair.items()}, {}, per_pair)

    def loss_weights(self, counts: Mapping[str, float]) -> Mapping[str, float | None]:
        factor = self._settings.supervised_weight
        own = self._family.loss_weights(counts) if factor else {}
        supervised = {term: weight and factor * weight for term, weight in own.items()}
        return supervised | {LOSS: 1.0, MARGIN: None, ACCURACY: None}

    def _sides(self, sample: Sample) -> list[Sample]:
        both = sides(sample, self._max_pixels)
        visits = _with_measures([side.visit for side in both])
        return [replace(side, visit=visit) for side, visit in zip(both, visits, strict=True)]


def _with_measures(visits: Sequence[Visit]) -> list[Visit]:
    chosen, rejected = visits
    count, *measures = chosen.measures
    return [
        chosen._replace(measures=(*measures[:count],)),
        rejected._replace(measures=(*measures[count:],)),
    ]
