"""The DPO loss, against its formula and against TRL."""

import math

import datasets
import pytest
import torch
import transformers

from ds_train.objectives.preference import rank_pairs, rewards
from ds_train.recipe.option_schema import PreferenceSection
from tests.helpers import build_family, train
from tests.text_helpers import source, write_jsonl


def test_text_gains_by_its_sum_and_an_image_by_its_mean():
    reference = {
        "text": torch.tensor([[9.0, 7.0], [3, 5]]),
        "flow": torch.tensor([[4.0, 4], [8, 8]]),
    }
    policy = {"text": torch.tensor([[6.0, 8.0], [3, 5]]), "flow": torch.tensor([[3.0, 4], [8, 8]])}
    settings = PreferenceSection(beta={"flow": 16})
    gains = rewards(policy, reference, {"text": "text", "flow": "flow"}, settings)
    assert gains.tolist() == pytest.approx([0.3 + 2, -0.1])
    ranking = rank_pairs(torch.cat([gains, gains.flip(0)]))
    assert ranking.loss.tolist() == pytest.approx([math.log1p(math.exp(m)) for m in (-2.4, 2.4)])
    assert ranking.is_right.tolist() == [1, 0]


def as_llama(config, tensors):
    model = transformers.LlamaForCausalLM(config)
    model.set_attn_implementation("sdpa")
    own = {n.removeprefix("language."): t for n, t in tensors.items() if n.startswith("language.")}
    model.load_state_dict(
        {
            n: own.get(n.removeprefix("model."), own["embed_tokens.weight"])
            for n in model.state_dict()
        }
    )
    return model


@pytest.mark.timeout(200)
def test_the_loss_and_the_gradients_are_trls(tmp_path):
    trl = pytest.importorskip("trl")
    pairs = [
        {
            "prompt": [{"role": "user", "content": "count " * number}],
            "chosen": [{"role": "assistant", "content": f"it is {number}"}],
            "rejected": [{"role": "assistant", "content": "no" * number}],
        }
        for number in range(1, 5)
    ]
    settings = [source(write_jsonl(tmp_path / "pairs.jsonl", pairs)), "preference.beta=0.3"]
    # Adam's first moment is then the last step's gradient.
    settings += ["optimizer={lr: 2e-4, betas: [0, 0.9], clip: 0}", "train.batch_size=4"]
    settings += ["schedule={kind: constant, warmup_steps: 0}", "data.workers=0"]
    run = train(tmp_path / "run", *settings, "train.steps=2", recipe="nanovlm/tiny")
    family = build_family(recipe="nanovlm/tiny")
    config, tokenizer = family.architecture.language, family.chat.tokenizer
    policy, reference = (as_llama(config, run.tensors(kind)) for kind in ("weights", "reference"))
    run = train(run.path, *settings, "train.steps=3", ranks=2, recipe="nanovlm/tiny")

    tokenizer.pad_token = tokenizer.eos_token
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    theirs = trl.DPOTrainer(
        policy,
        reference,
        trl.DPOConfig(str(tmp_path / "trl"), beta=0.3, **options),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=tokenizer,
    )
    loss = theirs.compute_loss(policy.train(), theirs.data_collator(list(theirs.train_dataset)))
    loss.backward()
    assert abs(loss.item() - math.log(2)) > 0.05
    assert run.curve()[-1] == pytest.approx(loss.item(), rel=1e-4)
    ours = run.tensors("exp_avg")
    for name, parameter in policy.named_parameters():
        error = ours[f"language.{name.removeprefix('model.')}"] - parameter.grad
        assert error.norm() < 1e-4 * parameter.grad.norm(), name
