import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel, CLIPImageProcessor, CLIPProcessor

from ds_train.data.sources.builtin.scenes import Scene
from ds_train.errors import UserError
from ds_train.evaluation.metrics import Scorer, summarize
from ds_train.generation.prompts import Case, Prompt
from tests.text_helpers import CPU, numbered_tokenizer


def scores(metrics, output, reference="7", clip_model=""):
    return Scorer(metrics, "--metric", clip_model, CPU).score(
        Case(Prompt("w5 w6"), reference), output
    )


def test_reasoning_is_no_part_of_an_answer():
    assert scores(["exact", "number"], "<think>\n#### 3\n</think>\n7") == {
        "exact": True,
        "number": True,
    }


def test_a_function_gives_a_verdict_a_number_several_or_nothing():
    def mine(prediction, reference, prompt):
        return {
            "same": np.bool_(prediction == reference),
            "n": torch.tensor(len(prompt)),
            "x": None,
        }

    assert scores([mine], "7") == {"mine/same": True, "mine/n": 5.0}
    for value in ("yes", float("nan"), [1]):
        with pytest.raises(UserError, match="Return a bool"):
            scores([lambda prediction, reference, value=value: value], "7")


@pytest.mark.parametrize("name", ["gone:score", "json:gone", "json:dumps", "json:__name__"])
def test_what_is_no_metric_is_refused(name):
    with pytest.raises(UserError, match=r"is not a function of \(prediction, reference\)"):
        scores([name], "7")


def test_means_have_their_standard_errors_and_their_own_counts():
    scored = [{"size": 2.0}, *[{"size": 4.0, "exact": n < 3} for n in range(4)]]
    line = summarize(scored, ["size", "exact"])
    assert (line["accuracy"], line["accuracy_stderr"], line["exact_samples"]) == (0.75, 0.25, 4)
    assert (line["size"], line["size_stderr"]) == pytest.approx((3.6, 0.4))
    assert "size_samples" not in line and "accuracy" not in summarize([{"size": 1.0}])


def test_the_clip_score_is_the_cosine_that_transformers_computes(tmp_path):
    from transformers import AutoTokenizer

    special = {"eos_token": ("</s>", 19), "pad_token": ("<pad>", 18)}
    tokenizer = AutoTokenizer.from_pretrained(numbered_tokenizer(tmp_path, 20, **special))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2}
    text = sizes | {"vocab_size": 20, "eos_token_id": 6, "bos_token_id": 0}
    vision = sizes | {"image_size": 8, "patch_size": 4}
    torch.manual_seed(1)
    config = AutoConfig.for_model("clip", text_config=text, vision_config=vision, projection_dim=2)
    (model := AutoModel.from_config(config).eval()).save_pretrained(tmp_path)
    processor = CLIPProcessor(CLIPImageProcessor(size=8, crop_size=8), tokenizer)
    processor.save_pretrained(tmp_path)
    images, found = [Scene.numbered(number).render() for number in range(6)], []
    for image in images:
        found.append(scores(["clip"], image, None, str(tmp_path))["clip"])
    inputs = processor(text=["w5 w6"], images=images, return_tensors="pt")
    cosines = model(**inputs).logits_per_text[0] / model.logit_scale.exp()
    assert max(found) > 0 and found == pytest.approx(
        (100 * cosines).clamp(min=0).tolist(), abs=1e-3
    )
