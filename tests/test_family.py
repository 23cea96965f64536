"""The loop serves a family that it has never heard of."""

import numpy as np
import pytest

from tests.helpers import assert_same_state, export, refusal, sample, train, zero_config
from tests.text_helpers import write_jsonl

pytestmark = pytest.mark.timeout(200)


@pytest.mark.parametrize("config", ["zero3", "zero2"])
def test_a_users_family_keeps_the_promises(tmp_path, shards, config):
    recipe = tmp_path / "bytes.yaml"
    recipe.write_text(
        f"""
        family: tests.own_family:Bytes
        data: {{sources: [{{path: {shards}}}], workers: 0}}
        train: {{steps: 12, batch_tokens: 200}}
        optimizer: {{lr: 0.02}}
        ema: {{decay: 0.5}}
        log: {{every: 1}}
        sample: {{prompts: [hello]}}
        """
    )
    one = train(tmp_path / "one", recipe=recipe)
    layout = [zero_config(tmp_path, config), "train.micro_batch_tokens=60"]
    train(tmp_path / "many", *layout, "train.steps=5", recipe=recipe, ranks=3)
    many = train(tmp_path / "many", *layout, recipe=recipe, ranks=2)

    assert {"loss/width" in line for line in one.metrics} == {True, False}
    assert one.curve("loss/text")[-1] < 0.8 * one.curve("loss/text")[0]
    np.testing.assert_allclose(many.curve(), one.curve(), rtol=1e-4)
    assert_same_state(many, one, atol=1e-5)
    assert set(one.tensors()) - set(one.tensors("ema")) == {"gain"}
    assert (many.path / "samples/step-00000012.txt").read_text() == "hello\nHELLO\n\n"
    sample(many.path, ["again"], None, tmp_path / "out", None, [])
    assert (tmp_path / "out/0000.txt").read_text() == "AGAIN"

    exported = export(one.path, tmp_path / "export", ema=False)
    sample(exported, ["more"], None, tmp_path / "out", None, ["family=tests.own_family:Bytes"])
    assert (tmp_path / "out/0001.txt").read_text() == "MORE"
    still = [f"model.init_from={exported}", "train.steps=1", "optimizer.lr=1e-12"]
    assert_same_state(train(tmp_path / "onward", *still, recipe=recipe), one, ["weights"], 1e-9)


def test_a_users_family_tunes_on_preferences(tmp_path):
    pair = {"prompt": "well?", "chosen": "yes", "rejected": "no"}
    pairs = write_jsonl(tmp_path / "pairs.jsonl", [pair] * 4)
    recipe = tmp_path / "answers.yaml"
    recipe.write_text(
        f"""
        family: tests.own_family:Answers
        data: {{sources: [{pairs}], workers: 0}}
        train: {{steps: 4, batch_size: 3}}
        log: {{every: 1}}
        preference: {{}}
        """
    )
    run = train(tmp_path / "run", zero_config(tmp_path), recipe=recipe, ranks=2)
    assert run.curve()[0] == pytest.approx(np.log(2))
    assert list(run.curve("preference/accuracy")) == [0.5, 1, 1, 1]
    unable = "family=tests.own_family:Bytes"
    assert "needs weighs_samples" in refusal(tmp_path / "unable", unable, recipe=recipe)
