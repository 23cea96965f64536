import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from ds_train.nn import cross_entropy
from ds_train.nn.cross_entropy import CHUNK_ELEMENTS, score


def plain(hidden, weight, targets):
    logits = F.linear(hidden, weight).float()
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    return F.cross_entropy(logits, targets, reduction="none"), entropy, logits.argmax(1) == targets


def assert_equals_plain(rows, with_entropy, device="cpu", dtype=torch.float32, **tolerance):
    torch.manual_seed(rows)
    inputs = [torch.randn(n, 8).to(device, dtype).requires_grad_() for n in (rows, 700)]
    targets = torch.randint(700, (rows,), device=device)
    targets[::2] = F.linear(*inputs).argmax(1)[::2]
    ours, theirs = score(*inputs, targets, with_entropy), plain(*inputs, targets)
    count = 1 + with_entropy
    torch.testing.assert_close(ours[:count], theirs[:count], **tolerance)
    assert ours.is_correct[::2].all() and (dtype != torch.float32 or ours[2].equal(theirs[2]))
    directions = [torch.randn(rows, device=device) for _ in range(count)]
    gradients = [torch.autograd.grad(each[:count], inputs, directions) for each in (ours, theirs)]
    torch.testing.assert_close(*gradients, **tolerance)


@pytest.mark.parametrize("with_entropy", [False, True])
@pytest.mark.parametrize("rows", [1, 256, 600])
def test_values_and_gradients_equal_the_plain_loss(monkeypatch, rows, with_entropy):
    monkeypatch.setitem(cross_entropy.CHUNK_ELEMENTS, "cpu", 1)
    assert_equals_plain(rows, with_entropy, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_bf16_on_a_gpu():
    assert_equals_plain(600, True, "cuda", torch.bfloat16, atol=0.3, rtol=0.05)


def test_no_rows_give_the_weight_a_gradient_of_zeros():
    hidden, weight = torch.zeros(0, 8, requires_grad=True), torch.ones(300, 8, requires_grad=True)
    score(hidden, weight, torch.zeros(0, dtype=torch.long)).loss.sum().backward()
    assert weight.grad.equal(torch.zeros(300, 8))


@pytest.mark.parametrize("rows", [4096, 16_384])
def test_no_tensor_grows_with_tokens_times_vocabulary(rows):
    class Largest(TorchDispatchMode):
        numel = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor):
                self.numel = max(self.numel, result.numel())
            return result

    with torch.device("meta"), Largest() as largest:
        hidden, weight = (torch.empty(n, 64, requires_grad=True) for n in (rows, 157_184))
        score(hidden, weight, torch.empty(rows, dtype=torch.long)).loss.sum().backward()
    assert largest.numel <= CHUNK_ELEMENTS["cuda"] < rows * 157_184 / 8
