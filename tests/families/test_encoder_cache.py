"""The encoder cache spares work, and changes no bit."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves

from ds_train.nn.encoders.cache import EncoderCache
from tests.families.lumina.conftest import encoders, gemma, vae  # noqa: F401
from tests.families.unified.helpers import SMALL, write_mixture
from tests.helpers import assert_same_state, build_family, build_planner, train

CPU = torch.device("cpu")


def test_a_full_cache_keeps_what_it_has():
    cache, asked = EncoderCache(max_bytes=100), []

    def outputs(keys):
        def encode(places):
            asked.extend(keys[place] for place in places)
            return [torch.full((10,), float(keys[place])) for place in places]

        return [output[0].item() for output in cache.outputs(keys, encode, CPU)]

    for keys in ([1, 2, 3], [3, 1, 2], [2, 4]):
        assert outputs(keys) == keys
    assert asked == [1, 2, 3, 3, 4]


@pytest.mark.parametrize("name", ["lumina", "bagel"])
def test_known_inputs_skip_the_encoders(tmp_path, small, encoders, vae, name):  # noqa: F811
    own = [*SMALL, write_mixture(tmp_path), f"encoders.vae={{path: {vae}, channels: 4, stride: 2}}"]
    lumina = [*small, *encoders, "encoders.text.cache=0"]
    family = build_family(*(lumina if name == "lumina" else own), recipe=f"{name}/tiny")
    family.load_encoders(CPU, torch.float32)
    assert family.has_costly_encoders
    planner, calls = build_planner(family), []
    plans = itertools.islice(planner.steps(planner.start), 2)
    examples = [family.encode(visit.read()) for plan in plans for visit in plan.visits]
    family.encoders.codec.model.encoder.register_forward_hook(lambda *_: calls.append("image"))
    if name == "lumina":
        family.encoders.text.model.register_forward_hook(lambda *_: calls.append("text"))

    def prepared(chosen):
        calls.clear()
        inputs = family.prepare(family.collate(chosen))
        return [each for each in tree_leaves(inputs) if torch.is_tensor(each)], len(calls)

    expected, every_call = prepared(examples)
    family.encoders.cache = EncoderCache(2**30)
    prepared(examples[::2])
    partly, some_calls = prepared(examples)
    known, no_calls = prepared(examples)
    assert every_call > some_calls > no_calls == 0
    torch.testing.assert_close([partly, known], [expected] * 2, rtol=0, atol=0)


@pytest.mark.timeout(200)
def test_it_turns_itself_on_for_many_epochs_alone(tmp_path, small, shards, encoders):  # noqa: F811
    settings = [*small, *encoders, f"data.sources=[{{path: {shards}, limit: 10}}]"]
    assert "cached" not in train(tmp_path / "on", *settings, "train.steps=2").output
    on = train(tmp_path / "on", *settings, "train.steps=8")
    off = train(tmp_path / "off", *settings, "train.steps=8", "data.encoder_cache_gib=0")
    assert "cached, in up to 2 GiB" in on.output and "cached" not in off.output
    assert_same_state(on, off)
