"""A language model's output layer, whose loss never holds the logits of all its rows at once."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Logits at once. A GPU needs large matmuls; on a CPU, larger ones only cost page faults.
CHUNK_ELEMENTS = {"cuda": 2**26, "cpu": 2**22}
_MIN_SIDE = 256  # of a chunk, so that its matmul is not limited by reading the other operand


class Scores(NamedTuple):
    """Each is [rows]."""

    loss: Tensor
    entropy: Tensor
    """Zero unless it was asked for."""
    is_correct: Tensor


class Head(nn.Linear):
    """The loss is computed in `forward`, because ZeRO-3 gathers the weight only for that call."""

    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__(width, vocabulary, bias=False)

    def forward(  # type: ignore[override]
        self, hidden: Tensor, targets: Tensor | None = None, with_entropy: bool = False
    ) -> Scores | Tensor:
        """Without targets, the logits."""
        if targets is None:
            return F.linear(hidden, self.weight).float()
        return score(hidden, self.weight, targets, with_entropy)


def score(hidden: Tensor, weight: Tensor, targets: Tensor, with_entropy: bool = False) -> Scores:
    """[rows, width], [vocabulary, width] and [rows]."""
    return Scores(*_ChunkedScores.apply(hidden, weight, targets, with_entropy))


def _chunks(length: int, other_side: int, device: torch.device) -> list[slice]:
    budget = CHUNK_ELEMENTS["cpu" if device.type == "cpu" else "cuda"]
    size = max(budget // max(other_side, 1), _MIN_SIDE)
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


class _ChunkedScores(torch.autograd.Function):
    """The forward pass takes some rows at a time. The backward pass computes the logits again, for
    some of the vocabulary at a time, so that each row of the weight's gradient is written once."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, with_entropy: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        loss, entropy, log_sum = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in "abc")
        is_correct = torch.empty_like(targets, dtype=torch.bool)
        for rows in _chunks(len(hidden), len(weight), hidden.device):
            logits = F.linear(hidden[rows], weight).float()  # [chunk, vocabulary]
            largest = logits.amax(dim=1)
            logits -= largest[:, None]
            of_target = logits.gather(1, targets[rows, None])[:, 0]
            odds = logits.exp() if with_entropy else logits.exp_()
            total = odds.sum(dim=1)
            loss[rows] = total.log() - of_target
            log_sum[rows] = total.log() + largest
            is_correct[rows] = of_target == 0
            if with_entropy:
                entropy[rows] = total.log() - odds.mul_(logits).sum(dim=1) / total
        ctx.save_for_backward(hidden, weight, targets, log_sum, entropy)
        ctx.with_entropy = with_entropy
        ctx.mark_non_differentiable(is_correct)
        return loss, entropy, is_correct

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, targets, log_sum, entropy = ctx.saved_tensors
        of_loss, of_entropy = (gradient[:, None] for gradient in gradients[:2])
        of_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        of_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for words in _chunks(len(weight), len(hidden), hidden.device):
            log_p = F.linear(hidden, weight[words]).float().sub_(log_sum[:, None])  # [rows, chunk]
            # d loss = p - onehot, and d entropy = -p (log p + entropy).
            factor = of_loss
            if ctx.with_entropy:
                factor = (log_p + entropy[:, None]).mul_(-of_entropy).add_(of_loss)
            of_logits = log_p.exp_().mul_(factor)
            columns = targets[:, None] - words.start
            inside = columns.clamp(0, of_logits.shape[1] - 1)
            of_logits = of_logits.scatter_add_(1, inside, -of_loss * (columns == inside))
            of_logits = of_logits.to(hidden.dtype)
            of_hidden += of_logits @ weight[words]
            if of_weight is not None:
                torch.mm(of_logits.T, hidden, out=of_weight[words])
        return of_hidden.to(hidden.dtype), of_weight, None, None
