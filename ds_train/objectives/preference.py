"""Direct preference optimization (Rafailov et al., 2023), over any measure of likelihood.

For text that is its log-probability, or a masked-diffusion bound on it. For an image it is minus
the mean squared error of its velocity (Wallace et al., 2023).
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_train.recipe.option_schema import Objective, PreferenceSection


class Ranking(NamedTuple):
    """Each is [pairs]."""

    loss: Tensor
    margin: Tensor
    is_right: Tensor
    """A half for a tie, as at the start."""


def rewards(
    policy: Mapping[str, Tensor],
    reference: Mapping[str, Tensor],
    objectives: Mapping[str, Objective],
    settings: PreferenceSection,
) -> Tensor:
    """[samples], from each term's [2, samples] summed losses and counts under both models."""
    gains = []
    for term, objective in objectives.items():
        sums, counts = policy[term]
        gain = settings.beta_of(objective) * (reference[term][0] - sums)
        gains.append(gain / counts.clamp(min=1) if objective == "flow" else gain)
    return torch.stack(gains).sum(dim=0)


def rank_pairs(rewards: Tensor) -> Ranking:
    """[2 * pairs], with each chosen sample before its rejected one."""
    margin = rewards[0::2] - rewards[1::2]
    return Ranking(-F.logsigmoid(margin), margin.detach(), (margin.detach().sign() + 1) / 2)
