import pickle

import pytest
import torch

from ds_train.data.loader import _ByValue


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(3),
        torch.empty(0, 3),
        torch.arange(6.0).view(2, 3).T.bfloat16(),
        torch.arange(6)[::2],
        torch.arange(6)[::7],
        torch.tensor([True, False]),
    ],
)
def test_tensors_leave_a_worker_unchanged(tensor):
    torch.testing.assert_close(pickle.loads(pickle.dumps(_ByValue(tensor))), tensor, rtol=0, atol=0)
