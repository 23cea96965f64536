import itertools
import pickle
import resource
from multiprocessing.reduction import ForkingPickler

import psutil
import pytest
import torch

from ds_train.data.handover import AsArray, Handover
from ds_train.data.loader import load_steps
from tests.helpers import build_family, build_planner, run_ranks

TENSORS = [
    torch.tensor(3),
    torch.empty(0, 3),
    torch.arange(6.0).view(2, 3).T.bfloat16(),
    torch.arange(6)[::2],
    torch.arange(6)[::7],
    torch.ones(1).expand(5),
    torch.tensor([True, False, True]),
    torch.arange(5.0).double(),
]


@pytest.mark.parametrize("extra", [0, 2**20 + 1])
def test_tensors_leave_a_worker_unchanged(extra):
    sent = [torch.arange(extra).byte(), *TENSORS]
    message = ForkingPickler.dumps(Handover({"tensors": list(map(AsArray, sent)), "name": "a"}))
    assert len(message) < 2000, "a large micro-batch must not go through the pipe"
    received = pickle.loads(message)
    assert received["name"] == "a"
    torch.testing.assert_close(received["tensors"], sent, rtol=0, atol=0)
    received["tensors"][-1].add_(1)  # a family may work in place
    torch.testing.assert_close(received["tensors"][:-1], sent[:-1], rtol=0, atol=0)


def load_large_steps(overrides):
    resource.setrlimit(resource.RLIMIT_NOFILE, (40, 400))

    def noises(workers):
        family = build_family(*overrides, f"data.workers={workers}")
        planner = build_planner(family)
        plans = itertools.islice(planner.steps(planner.start), 8)
        steps = load_steps(plans, family, 0, 1, pin_memory=False, micro_batch_tokens=1)
        assert len(psutil.Process().children()) == workers, "they fork before they are needed"
        return [sum(each.batch.noise.sum() for each in step.micro_batches) for step in steps]

    assert noises(0) == noises(1)


@pytest.mark.timeout(200)
def test_a_step_may_have_more_micro_batches_than_the_soft_limit_of_files(small):
    outcome = run_ranks(
        1, load_large_steps, [*small, "data.resolutions=[160]", "train.batch_size=60"]
    )
    assert outcome.status == 0, outcome.output
