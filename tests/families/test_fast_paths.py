"""What a GPU's speed depends on, as far as a CPU can show it."""

import copy
import random
import weakref
from collections import Counter

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ds_train.distributed.choice import Choice, Recompute
from ds_train.distributed.engine import adapt_blocks
from ds_train.distributed.layout.meta_model import META, MetaModel
from ds_train.distributed.trainable import build_trainable
from ds_train.errors import SkipSample
from ds_train.nn.attention.packed import Kernels
from ds_train.nn.execution import compiling
from ds_train.nn.execution.compiling import Compiler
from ds_train.nn.execution.transfer import to_device
from tests.helpers import assert_same_state, build_family, build_planner, train, zero_config
from tests.trainer.test_survival import settings_of

FAMILIES = ["lumina", "nanovlm", "llada2", "bagel", "llada_o", "modus"]
aten = torch.ops.aten


def family_and_batches(name, folder, shards, count):
    settings = [each for each in settings_of(name, folder, shards) if "part_lr" not in each]
    family, rng = build_family(*settings, recipe=f"{name}/tiny"), random.Random(0)
    planner, examples = build_planner(family), []
    for _, plan in zip(range(8), planner.steps(planner.start), strict=False):
        for visit in plan.visits:
            try:
                examples.append(family.encode(visit.read()))
            except SkipSample:
                continue
    return family, [family.collate(rng.sample(examples, rng.randint(2, 7))) for _ in range(count)]


def run(family, model, batch):
    with torch.no_grad():
        inputs = family.prepare(batch)
    loss = sum(family.losses(model, inputs).sums.values())
    loss.backward()
    return loss


class Transfers(TorchDispatchMode):
    """The meta device has no values, so a read of one fails. This also counts copies to it."""

    def __init__(self):
        super().__init__()
        self.found, self.num_operations = Counter(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if torch.is_tensor(x) and x.ndim]
        is_mixed = len({tensor.device for tensor in tensors}) > 1
        if is_mixed and not (kwargs or {}).get("non_blocking"):
            self.found[str(function)] += 1
        self.num_operations += 1
        return result


@pytest.mark.parametrize("name", FAMILIES)
def test_the_host_never_waits_for_the_device(tmp_path, shards, name):
    family, batches = family_and_batches(name, tmp_path, shards, 2)
    family.load_encoders(META, torch.bfloat16)
    model = MetaModel.of(family, None, torch.bfloat16).model
    first, *others = (
        to_device(Kernels("flash").applied_to(batch), META)
        for batch in [*batches, family.collate([])]
    )
    run(family, model, first)  # which moves a few constants
    with Transfers() as transfers:
        for batch in others:
            run(family, model, batch)
    assert transfers.num_operations > 500 and not transfers.found


def models(family, **settings):
    """A random model, and a copy of it whose blocks have those settings."""
    torch.manual_seed(0)
    plain = build_trainable(family, family.recipe.lora)
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    fast = copy.deepcopy(plain)
    train, adapted = family.recipe.train.model_copy(update=settings), copy.copy(family)
    adapted.recipe = family.recipe.model_copy(update={"train": train})
    adapt_blocks(
        fast, adapted, Choice(1, Recompute.stated(train), train.compile is True), False, Compiler()
    )
    return plain, fast


def results(family, model, batch):
    model.zero_grad()
    return run(family, model, batch).cpu(), [p.grad for p in model.parameters() if p.requires_grad]


@pytest.fixture
def graphs(monkeypatch):
    """Those that the compiler is given. They run as they are, without a C++ compiler."""
    found, compile = [], torch.compile

    def backend(graph, _):
        found.append(graph)
        return graph.forward

    monkeypatch.setattr(compiling.torch, "compile", lambda f, **k: compile(f, backend=backend, **k))
    torch.compiler.reset()
    counters.clear()
    return found


@pytest.mark.parametrize(
    ("name", "checkpointing"),
    [("lumina", False), ("nanovlm", True), ("llada2", True), ("bagel", False)],
)
def test_each_kind_of_block_compiles_whole_and_once(tmp_path, shards, graphs, name, checkpointing):
    family, batches = family_and_batches(name, tmp_path, shards, 20)
    plain, fast = models(family, compile=True, activation_checkpointing=checkpointing)
    for batch in batches:
        found = results(family, fast, batch)
    torch.testing.assert_close(found, results(family, plain, batch), atol=1e-4, rtol=1e-4)
    # Each family has two kinds of block. A lone tile, or an idle expert, gets a graph of its own.
    assert not counters["graph_break"] and 2 <= len(graphs) <= 3


@pytest.mark.parametrize("name", ["lumina", "nanovlm", "llada2", "bagel"])
@pytest.mark.parametrize("checkpointing", [False, True, "selective"])
def test_recomputing_and_offloading_change_no_bit(
    tmp_path, shards, monkeypatch, name, checkpointing
):
    monkeypatch.setattr("ds_train.nn.execution.recompute._SMALLEST_OFFLOADED", 1)
    family, (batch,) = family_and_batches(name, tmp_path, shards, 1)
    plain, lean = models(family, activation_checkpointing=checkpointing, activation_offload=True)
    found, expected = (results(family, model, batch) for model in (lean, plain))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("offload", [False, True])
def test_offloading_lets_go_of_a_recomputed_blocks_input(tmp_path, shards, monkeypatch, offload):
    monkeypatch.setattr("ds_train.nn.execution.recompute._SMALLEST_OFFLOADED", 1)
    family, (batch,) = family_and_batches("lumina", tmp_path, shards, 1)
    _, model = models(family, activation_checkpointing=True, activation_offload=offload)
    seen = []
    model.layers[1].register_forward_pre_hook(
        lambda _, args: seen.append(weakref.ref(args[0].untyped_storage()))
    )
    losses = family.losses(model, family.prepare(batch))
    assert losses.sums["flow"].requires_grad and (seen[0]() is None) == offload


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("lumina", "train.activation_offload=true"),
        ("llada2", "train.activation_checkpointing=true"),
        ("bagel", "train.activation_checkpointing=selective"),
        ("nanovlm", "lora={rank: 2, allow_random_base: true}"),
    ],
)
def test_a_compiled_run_on_two_ranks_is_the_plain_run(tmp_path, shards, monkeypatch, name, own):
    monkeypatch.setattr("tests.helpers.TIMEOUT", 1200)
    settings = [*settings_of(name, tmp_path, shards), "train.steps=4", own]
    plain = train(tmp_path / "plain", *settings, recipe=f"{name}/tiny")
    settings += ["train.compile=true", zero_config(tmp_path)]
    fast = train(tmp_path / "fast", *settings, recipe=f"{name}/tiny", ranks=2)
    assert_same_state(fast, plain, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {"activation_offload": True}) for name in FAMILIES),
        ("lumina", {"compile": True, "activation_checkpointing": "selective"}),
        ("llada2", {"compile": True}),
        ("bagel", {"compile": True, "activation_checkpointing": True}),
    ],
)
def test_a_gpu_in_bf16_has_the_cpus_loss_and_gradients(
    tmp_path, shards, monkeypatch, name, settings
):
    monkeypatch.setattr("ds_train.nn.execution.recompute._SMALLEST_OFFLOADED", 1)
    family, batches = family_and_batches(name, tmp_path, shards, 3)
    plain, fast = models(family, **settings)
    expected = results(family, plain, batches[-1])

    cuda = torch.device("cuda")
    kernels = Kernels.choose("auto", cuda, torch.bfloat16, allows_flex=True)
    family.load_encoders(cuda, torch.bfloat16)
    for parameter in fast.to(cuda).parameters():
        parameter.data = parameter.data.bfloat16()
    for batch in batches:
        loss, gradients = results(family, fast, to_device(kernels.applied_to(batch), cuda))
    assert loss.item() == pytest.approx(expected[0].item(), rel=3e-2)
    found, wanted = (
        torch.cat([g.flatten().float().cpu() for g in x]) for x in (gradients, expected[1])
    )
    assert (found - wanted).norm() < 0.15 * wanted.norm()
