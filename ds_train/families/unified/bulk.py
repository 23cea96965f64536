"""What `Outliner` and `load_of` give one visit, for thousands at once.

A step for a thousand GPUs has ten thousand samples. This makes the same draws in the same order,
one entry of all samples at a time, and leaves the rare kinds of sample to `Outliner`.
"""

import numpy as np

from ds_train.data.columnar import VisitColumns
from ds_train.families.unified.documents import Role, Task
from ds_train.families.unified.outline import Load, Outliner, own_pairs
from ds_train.families.unified.segments import Mode
from ds_train.families.unified.sizing import Sizer

_MOST_ENTRIES = 32
_NONE = -1
Rows = np.ndarray  # the numbers of some of the visits


class BulkOutline:
    """Every array has a row for each visit. Only those that are `is_known` mean anything."""

    def __init__(self, outliner: Outliner, visits: VisitColumns) -> None:
        self._outliner, self._visits, self._rng = outliner, visits, visits.generators
        self._values, starts, stops = visits.measures
        self.is_known = stops > starts
        self.tasks = np.full(len(starts), _NONE)
        self.tasks[self.is_known] = self._values[starts[self.is_known]]
        self.load = Load(*np.zeros((len(Load._fields), len(starts)), np.int64))
        self._shared = np.zeros(len(starts), np.int64)  # the tokens that later ones see

        places = self._places_of_entries()  # [visits, entries]
        is_edit = self.tasks == Task.EDIT
        self._keep_some_steps(places, np.flatnonzero(is_edit & self.is_known))
        roles = np.where(places == _NONE, _NONE, self._values[places])
        roles[is_edit, 0] = Role.GIVEN
        last = (roles != _NONE).sum(axis=1) - 1
        self.is_known &= np.isin(roles[np.arange(len(roles)), last], (Role.ANSWER, Role.DRAWN))
        self.is_known &= (roles != Role.VIDEO).all(axis=1)
        self.has_latents = (roles == Role.DRAWN).any(axis=1)
        self._num_seen = (roles == Role.SEEN).sum(axis=1)
        for number in range(last.max() + 1):
            rows = np.flatnonzero(self.is_known & (last >= number))
            self._add_entries(rows, roles[rows, number], places[rows, number], last[rows] > number)
        self.is_known &= self.load.tokens <= outliner.recipe.chat.max_tokens

    def _places_of_entries(self) -> np.ndarray:
        """Where each entry's role lies among the measures. Its count and options follow."""
        _, starts, stops = self._visits.measures
        places, at = np.full((len(starts), _MOST_ENTRIES), _NONE), starts + 1
        for number in range(_MOST_ENTRIES):
            if not len(rows := np.flatnonzero(at < stops)):
                break
            places[rows, number] = at[rows]
            at[rows] += 2 + self._values[at[rows] + 1]
        self.is_known &= at >= stops
        return places

    def _keep_some_steps(self, places: np.ndarray, rows: Rows) -> None:
        """A chain's picture k > 0 is its entry 3k - 1, between its instruction and a joined one."""
        num_steps = (places[rows] != _NONE).sum(axis=1) // 3
        start = self._rng.integers(rows, num_steps)
        is_pair = (self._rng.integers(rows, 2) == 1) & (start + 1 < num_steps)
        is_joined = is_pair.copy()
        is_joined[is_pair] = self._rng.random(rows[is_pair]) < 0.5
        entries = np.maximum(3 * start[:, None] + [-1, 1, 2, 4, 5], 0)
        entries[is_joined, 1:3] += [2, 3]
        kept = places[rows[:, None], entries.clip(max=_MOST_ENTRIES - 1)]
        kept[is_joined | ~is_pair, 3:] = _NONE
        places[rows] = _NONE
        places[rows, : kept.shape[1]] = kept

    def _add_entries(
        self, rows: Rows, roles: np.ndarray, places: np.ndarray, is_followed: np.ndarray
    ) -> None:
        for add, chosen in (
            (self._add_prompts, (roles == Role.PROMPT) | (roles == Role.JOINED)),
            (self._add_answers, roles == Role.ANSWER),
            (self._add_seen, roles == Role.SEEN),
            (self._add_targets, roles == Role.DRAWN),
            (self._add_conditions, (roles >= Role.GIVEN) & is_followed),
        ):
            if chosen.any():
                add(rows[chosen], places[chosen])

    def _add_prompts(self, rows: Rows, places: np.ndarray) -> None:
        option = (self._rng.random(rows) * self._values[places + 1]).astype(np.int64)
        kept = self._is_kept(rows, self._outliner.recipe.dropout.text)
        self._add(
            rows[kept], self._values[places + 2 + option][kept] + 2, self._outliner.answers.mode
        )

    def _add_answers(self, rows: Rows, places: np.ndarray) -> None:
        answers = self._outliner.answers
        lengths = answers.plain_lengths(self._values[places + 2] + 1, rows, self._rng)
        self.is_known[rows[lengths == 0]] = False
        self.load.outputs[rows] += lengths
        self._add(rows, 1 + lengths, answers.scored_mode)

    def _add_seen(self, rows: Rows, places: np.ndarray) -> None:
        sharing = np.where(self.tasks[rows] == Task.ANSWER, self._num_seen[rows], 1)
        self._add_views(rows, self._areas(rows, places, self._outliner.sizers.vit, sharing))

    def _add_targets(self, rows: Rows, places: np.ndarray) -> None:
        self._add_latents(rows, places, "noise")

    def _add_conditions(self, rows: Rows, places: np.ndarray) -> None:
        recipe, sizer = self._outliner.recipe, self._outliner.sizers.vit_condition
        kept = self._is_kept(rows, recipe.dropout.latents)
        self._add_latents(rows[kept], places[kept], "full")
        if recipe.model.understanding:
            kept = self._is_kept(rows, recipe.dropout.vit)
            self._add_views(rows[kept], self._areas(rows[kept], places[kept], sizer))

    def _add_latents(self, rows: Rows, places: np.ndarray, mode: Mode) -> None:
        areas = self._areas(rows, places, self._outliner.sizers.latents)
        self.load.pictures[rows] += 1
        self._add(rows, areas + 2 + self._outliner.has_class_token, mode)

    def _add_views(self, rows: Rows, areas: np.ndarray) -> None:
        self.load.pictures[rows] += 1
        self.load.patches[rows] += areas
        self.load.patch_pairs[rows] += areas**2
        self._add(rows, areas + 2, "full")

    def _add(self, rows: Rows, lengths: np.ndarray, mode: Mode) -> None:
        self.load.tokens[rows] += lengths
        self.load.pairs[rows] += lengths * self._shared[rows] + own_pairs(lengths, mode)
        self._shared[rows] += lengths * (mode != "noise")

    def _is_kept(self, rows: Rows, rate: float) -> np.ndarray:
        kept = self.tasks[rows] == Task.ANSWER
        kept[~kept] = self._rng.random(rows[~kept]) >= rate
        return kept

    def _areas(
        self, rows: Rows, places: np.ndarray, sizer: Sizer, sharing: np.ndarray | int = 1
    ) -> np.ndarray:
        sizes = self._visits.sizes
        return sizer.areas(sizes.values[sizes.starts[rows] + self._values[places + 2]], sharing)
