"""Against what the published code computes from small random checkpoints."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ds_train.families.unified.data.answers import AnswerShape
from ds_train.families.unified.data.batches import flow_time
from ds_train.families.unified.data.encoders import Encoded
from ds_train.families.unified.data.segments import Latents, Text, VitImage, arrange
from ds_train.families.unified.model.network import position_table
from ds_train.nn.attention.patterns import is_visible
from ds_train.nn.rows import patchify
from tests.families.unified.helpers import published_family
from tests.nn.test_flex import flex_mask
from tests.text_helpers import starting_model

pytestmark = pytest.mark.reference
CLOSE = {"rtol": 1e-4, "atol": 2e-5}
TERMS = {"text": "ce", "flow": "mse", "repa": "repa", "reg": "reg"}


class Case:
    def __init__(self, folder, name, scratch):
        self.folder, self.facts = folder, json.loads((folder / f"{name}.json").read_text())
        self.tensors = load_file(folder / f"{name}.safetensors")
        self.stated = [each for sample in self.facts["samples"] for each in sample["segments"]]
        settings, weights = self.facts["model"], self.facts["loss_weights"]
        overrides = [f"text={{weight: {weights['ce']}, reduction: square}}"]
        overrides += [f"flow.weight={weights['mse']}"]
        if "repa" in weights:
            teacher = {"model_type": "dinov2", "hidden_size": settings["teacher_dim"]}
            (scratch / "config.json").write_text(json.dumps(teacher))
            overrides += [
                f"alignment={{teacher: {scratch}, layer: {settings['repa_output_depth']}}}",
                f"alignment={{repa_weight: {weights['repa']}, reg_weight: {weights['reg']}}}",
            ]
        self.family = published_family(folder, scratch / "tokenizer", *overrides)
        self.model = starting_model(self.family)
        if "repa" in weights:
            self.model.load_state_dict(load_file(folder / "repa_heads.safetensors"), strict=False)
        self.samples = [list(map(self.segment, s["segments"])) for s in self.facts["samples"]]
        self.arranged = [
            arrange(list(map(self.family.packer.extent, sample))) for sample in self.samples
        ]
        self.run()

    def segment(self, stated):
        if stated["kind"] == "text":
            scored = (np.array(stated[key], np.int64) for key in ("loss_at", "labels"))
            weights = np.array(stated["weights"])
            return Text(np.array(stated["ids"]), stated["attention"], *scored, weights)
        markers = np.array(stated["markers"])
        if stated["kind"] == "vit_image":
            return VitImage(markers, self.tensors[stated["pixels"]].permute(1, 2, 0).numpy())
        grid = tuple(side // 2 for side in self.tensors[stated["latent"]].shape[1:])
        latents = Latents(markers, grid, None, stated["attention"], 1 - stated["t"])
        if "noise" in stated:
            latents = replace(latents, noise=self.patches(stated["noise"]).numpy())
        if "cls_noise" in stated:
            latents = replace(latents, class_noise=self.tensors[stated["cls_noise"]].numpy())
        return latents

    def patches(self, name):
        return patchify(self.tensors[name][None], 2)

    def run(self):
        def given(key, read):
            rows = [read(each[key]) for each in self.stated if key in each]
            return torch.cat(rows) if rows else None

        self.batch = self.family.collate(self.samples)
        clean = Encoded(
            given("latent", self.patches),
            given("teacher_patches", lambda name: self.tensors[name].flatten(0, 1)),
            given("teacher_cls", lambda name: self.tensors[name][None]),
        )
        self.model.register_forward_hook(lambda *call: setattr(self, "outputs", call[2]))
        self.model.language_model.register_forward_hook(
            lambda *call: setattr(self, "hidden", torch.cat(call[2][:2]))
        )
        self.sums = self.family.losses(self.model, (self.batch, clean)).sums

    def as_they_read(self, values):
        """From attention's order to that of the samples."""
        parts = values.split([len(each.order) for each in self.arranged])
        pairs = zip(parts, self.arranged, strict=True)
        return torch.cat([part[each.order.argsort()] for part, each in pairs])


@pytest.fixture(
    scope="module", params=["bagel/case", "llada_o/case", "llada_o/case_sft", "llada_o/case_repa"]
)
def case(request, tmp_path_factory):
    path = request.config.getoption("--reference-dir") / request.param
    return Case(path.parent, path.name, tmp_path_factory.mktemp("case"))


def test_positions_and_masks(case):
    positions = case.as_they_read(case.batch.stream.positions)
    assert positions.tolist() == case.tensors["expected.position_ids"].tolist()
    for number, (order, _, spans) in enumerate(case.arranged):
        ours = is_visible(torch.from_numpy(spans), torch.arange(len(spans)))
        assert torch.equal(ours, case.tensors[f"expected.mask.{number}"][order][:, order])
        assert torch.equal(ours, flex_mask(spans))


def test_states_token_losses_and_velocities(case):
    outputs, pictures, expected = case.outputs, case.batch.images, case.tensors
    hidden = case.as_they_read(case.batch.stream.to_attention.apply(case.hidden))
    torch.testing.assert_close(hidden, expected["expected.hidden"], **CLOSE)
    torch.testing.assert_close(outputs.text.loss, expected["expected.ce"], **CLOSE)
    velocity = -outputs.velocity[pictures.is_target[pictures.image_of_row]]
    torch.testing.assert_close(velocity, expected["expected.velocity"], **CLOSE)
    torch.testing.assert_close(case.sums["flow"], expected["expected.mse"].sum(), **CLOSE)
    if "expected.cls_velocity" in expected:
        velocity = -outputs.class_velocity[pictures.is_target]
        torch.testing.assert_close(velocity, expected["expected.cls_velocity"], **CLOSE)


def test_losses_and_gradient_norms(case):
    counts = dict(case.family.counts(case.batch))
    counts["flow"] += counts.get("reg", 0)  # there, class tokens inflate this denominator
    means = {term: total / counts[term] for term, total in case.sums.items()}
    weights = case.family.loss_weights(counts)
    total = sum(weights[term] * mean for term, mean in means.items())
    ours = {TERMS[term]: mean.item() for term, mean in means.items()} | {"total": total.item()}
    assert ours == pytest.approx(case.facts["losses"], rel=1e-4, abs=2e-5)
    total.backward()
    trained = {name: p for name, p in case.model.named_parameters() if p.requires_grad}
    norms = {name: parameter.grad.norm().item() for name, parameter in trained.items()}
    assert norms == pytest.approx(case.facts["grad_norms"], rel=1e-4, abs=1e-6)


def test_the_fixed_tables_and_the_time_shift(case):
    for name in ("vit_pos_embed", "latent_pos_embed"):
        stored = case.model.get_submodule(name).pos_embed
        computed = position_table(round(len(stored) ** 0.5), stored.shape[1])
        torch.testing.assert_close(computed, stored.data, **CLOSE)
    shift = case.facts["model"]["timestep_shift"]
    for stated in filter(lambda each: "t_logit" in each, case.stated):
        drawn = 1 / (1 + np.exp(-stated["t_logit"]))
        assert 1 - flow_time(drawn, shift) == pytest.approx(stated["t"], rel=1e-5)


def test_answers_get_the_published_labels_and_weights(case):
    answers = case.family.planner.answers
    scored = [each for each in case.stated if each.get("loss_at")]
    assert scored
    for stated in scored:
        length = stated["length"] - 1
        if "mask_prob" in stated:
            weight = answers.weight(length, stated["mask_prob"])
            assert stated["weights"] == pytest.approx([weight] * len(stated["labels"]), rel=1e-5)
            continue
        (ours,) = answers.segments(np.array(stated["ids"][1:-1]), AnswerShape(length), None)
        for key in ("ids", "loss_at", "labels", "weights"):
            assert getattr(ours, key).tolist() == pytest.approx(stated[key], rel=1e-5)
