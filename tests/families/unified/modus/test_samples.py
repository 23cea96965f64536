"""Any-to-any samples, from the published layout to their segments and their losses."""

import io
import itertools
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from pyarrow import parquet
from pycocotools import mask as coco_masks

from ds_train.data.sources.builtin.scene_modalities import scene_files
from ds_train.errors import SkipSample, UserError
from ds_train.families.unified.data.batches import sample_time
from ds_train.families.unified.data.segments import Gap, Latents, Text, VitImage
from ds_train.families.unified.modus.modalities.masks import TAB20, Masks, foreground
from ds_train.families.unified.recipe import FlowSection
from tests.families.unified.modus.helpers import TARGETS, small_modus, sources
from tests.families.unified.test_draws import visits_of
from tests.helpers import build_planner, image_bytes, write_tar
from tests.text_helpers import first_epoch, starting_model

KEPT = "dropout={text: 0, vit: 0, latents: 0}"
LEFT_HALF = np.asfortranarray(np.tile(np.arange(12) < 6, (6, 1)), np.uint8)
RUNS = coco_masks.encode(LEFT_HALF)  # its counts are bytes
ROW = {
    "uid": "a",
    "rgb": image_bytes((12, 6)),
    "depth": image_bytes((12, 6), mode="L", color=9),
    "edges": None,
    "caption": "two cats",
    "mosaic": [7, 0, 1, 2, 3, 4, 5, 6, 7],
    "grounding": [{"phrase": "a cat", "bbox": [0, 250, 500, 999]}],
    "det_seg": {
        "size": [12, 6],
        "prompt": "cat .",
        "instances": [
            {"category": "cat", "bbox": [0.0, 3, 6, 6], "score": 0.5, "segmentation": RUNS},
            {"category": "cat", "bbox": [6.0, 0, 9, 3], "score": 0.5, "segmentation": RUNS},
        ],
    },
    "coco_det": json.dumps(
        {
            "image_size": [12, 6],
            "detections": [{"bbox": [6, 0, 12, 6], "label": 2}, {"bbox": [0, 3, 3, 6], "label": 0}],
        }
    ),
}
RGB = "clean:vision vit:vision"


def told(family, segments):
    words = []
    for segment in (each for each in segments if not isinstance(each, Gap)):
        text = family.vocabulary.tokenizer.decode(segment.ids)
        if isinstance(segment, Text):
            text = text.replace("<|im_start|>", "").replace("<|im_end|>", "")
            text = text.replace("|><|", " ").strip("<|>")
            words.append(f"({text})" if len(segment.labels) else text)
        else:
            kind = "vit" if isinstance(segment, VitImage) else "clean"
            assert text.endswith("_start|><|vision_end|>")
            words.append(f"{'noisy' if segment.mode == 'noise' else kind}:{text[2:].split('_')[0]}")
    return " ".join(words)


def read(folder, target, conditions, *overrides, row=ROW):
    parquet.write_table(pa.Table.from_pylist([row]), path := folder / "rows.parquet")
    family = small_modus(sources(path, target, conditions=conditions), KEPT, *overrides)
    samples, skipped = first_epoch(family)
    (result,) = [told(family, each) for each in samples.values()] + list(skipped.values())
    return result


BOX = "det_start x1_000 y1_006 x2_012 y2_023 det_end"
MOSAIC = " ".join(["mosaic_start", *(f"mosaic_{n:04d}" for n in ROW["mosaic"]), "mosaic_end"])


@pytest.mark.parametrize(
    ("target", "condition", "expected"),
    [
        ("depth", "rgb", f"{RGB} noisy:depth"),
        ("rgb", "caption", "two cats noisy:vision"),
        ("caption", "depth", "clean:depth vit:depth (two cats)"),
        ("mosaic", "rgb", f"{RGB} ({MOSAIC})"),
        ("det", "rgb", f"{RGB} [start grounding the phrase] a cat ({BOX})"),
        ("rgb", "det", f"a cat {BOX} noisy:vision"),
        ("seg", "mosaic", f"{MOSAIC} start segment the mask of cat noisy:seg"),
        ("rgb", "seg", "mask category: cat clean:seg vit:seg noisy:vision"),
        (
            "detect",
            "rgb",
            f"{RGB} start detect the box of cat (det_start x1_012 y1_000 x2_018 y2_012 "
            "x1_000 y1_012 x2_012 y2_023 det_end)",
        ),
        (
            "objects",
            "rgb",
            f"{RGB} (objects_start x1_000 y1_012 x2_006 y2_023 objects_00 "
            "x1_012 y1_000 x2_023 y2_023 objects_02 objects_end)",
        ),
    ],
)
def test_the_published_parquet_layout(tmp_path, target, condition, expected):
    assert read(tmp_path, target, [condition], "tasks.phrase_dropout=0") == expected


def test_codes_may_be_nested_or_written_with_a_point(tmp_path):
    row = ROW | {"mosaic": np.array(ROW["mosaic"], float).reshape(3, 3).tolist()}
    assert read(tmp_path, "mosaic", ["rgb"], row=row) == f"{RGB} ({MOSAIC})"


def test_instructions_and_representations(tmp_path):
    both = "tasks={condition_instructions: true, target_instructions: true, phrase_dropout: 1}"
    label = "model.modalities.det.label=grounding"
    order = f"[start{' depth' * 10}]"
    assert (
        read(tmp_path, "depth", ["det"], both, label)
        == f"[start grounding] {BOX} {order} noisy:depth"
    )
    expected = "[start rgb] vit:vision start segment the mask of cat noisy:seg"
    no_latents = "model.modalities.rgb={kind: image, latents: false}"
    assert read(tmp_path, "seg", ["rgb"], both, no_latents) == expected


@pytest.mark.parametrize(
    ("target", "left"),
    [("depth", "noisy"), ("mosaic", "("), ("det", "[start"), ("seg", "noisy")]
    + [(target, RGB) for target in ("caption", "objects", "detect")],
)
def test_which_targets_keep_their_conditions(tmp_path, target, left):
    assert read(tmp_path, target, ["rgb"], "dropout={text: 1, vit: 1, latents: 1}").startswith(left)


@pytest.mark.parametrize(
    ("target", "changed", "reason"),
    [
        ("edges", {}, "it has no edges"),
        ("depth", {"rgb": None}, "0 of the 1 condition(s)"),
        ("seg", {"det_seg": {"size": [1, 1], "instances": []}}, "it has no seg"),
        ("objects", {"coco_det": '{"detections": []}'}, "it has no objects"),
        ("depth", {"mosaic": [1, 2]}, "not 9 whole numbers below 8"),
        ("depth", {"mosaic": [8] * 9}, "not 9 whole numbers below 8"),
        ("depth", {"grounding": [{"phrase": "a", "bbox": [1, 2]}]}, "'grounding.0.bbox"),
        ("depth", {"grounding": [{"phrase": "a", "bbox": [500, 500, 20, 20]}]}, "[x1, y1, x2, y2]"),
        ("depth", {"coco_det": '{"detections": [{"bbox": [0, 0, 1, 1], "label": 3}]}'}, "0 to 2"),
        ("depth", {"grounding": [{"phrase": "a", "bbox": [0.1, 0.1, 0.5, 1]}]}, "in fractions"),
        ("depth", {"grounding": [{"phrase": "a", "bbox": [9, 9, 900, 3000]}]}, "within 1000"),
        ("depth", {"depth": [ROW["depth"]] * 2}, "several images for depth"),
        ("depth", {"coco_det": "{oops"}, "'coco_det' is malformed"),
    ],
)
def test_what_cannot_be_used_is_named(tmp_path, target, changed, reason):
    assert reason in read(tmp_path, target, ["rgb"], "data.missing_target=skip", row=ROW | changed)


@pytest.mark.parametrize(
    "segmentation",
    [
        RUNS,
        RUNS["counts"].decode(),
        {"size": [6, 12], "counts": [0, 36, 36]},
        [[0, 0, 6, 0, 6, 6, 0, 6]],
    ],
)
def test_cocos_encodings_are_painted_on_black(segmentation):
    painted = Masks((12, 6), [segmentation]).painted(np.random.default_rng(0))
    assert np.array_equal(foreground(painted), LEFT_HALF)
    assert list(painted.getpixel((0, 0))) in TAB20.tolist() and painted.getpixel((6, 0)) == (
        0,
        0,
        0,
    )


@pytest.mark.parametrize("seed", range(10))
def test_runs_must_cover_their_image(seed):
    rng = np.random.default_rng(seed)
    mask = np.asfortranarray(rng.random((50, 40)) < rng.choice([0.001, 0.5, 0.999]), np.uint8)
    counts = coco_masks.encode(mask)["counts"].decode()
    assert np.array_equal(foreground(Masks((40, 50), [counts]).painted(rng)), mask)
    for short in (counts, {"size": [51, 40], "counts": [10, 20]}):
        with pytest.raises(SkipSample, match="do not cover"):
            Masks((40, 51), [short]).painted(rng)


def test_columns_are_found_as_people_write_them(tmp_path):
    (tmp_path / "a.png").write_bytes(ROW["rgb"])
    (table := tmp_path / "a.csv").write_text("file_name,Infrared,Note\na.png,a.png,3\n")
    shard = write_tar(
        tmp_path / "a.tar",
        {"a.png": ROW["rgb"], "a.infrared.png": ROW["rgb"], "a.note.json": "[3]\n"},
    )
    own = "heat: {kind: image, column: Infrared}, "
    own += "n: {kind: codebook, column: Note, codes: 4, length: 1}"
    for path in (table, shard):
        exactly = "tasks={max_conditions: 2, exact_conditions: true}"
        family = small_modus(f"model.modalities={{{own}}}", sources(path, "n"), exactly, KEPT)
        (sample,) = first_epoch(family)[0].values()
        assert RGB in told(family, sample) and told(family, sample).endswith(
            "(n_start n_0003 n_end)"
        )


@pytest.mark.parametrize("number", range(12))
def test_the_built_in_modalities_agree(number):
    files = scene_files(number)
    record, depth = (
        json.loads(files["json"]),
        np.asarray(Image.open(io.BytesIO(files["depth.bmp"]))),
    )
    nearest = record["det_seg"]["instances"][-1]
    mask = foreground(Masks((48, 48), [nearest["segmentation"]]).painted(np.random.default_rng(0)))
    assert list(Image.fromarray(mask).getbbox()) == nearest["bbox"]
    assert (depth[mask] == depth.max()).all()


@pytest.mark.parametrize(
    ("tasks", "counts"),
    [
        ("max_conditions: 3", {1, 2, 3}),
        ("max_conditions: 2, exact_conditions: true", {2}),
        ("max_conditions: null", set(range(1, 8))),
    ],
)
def test_conditions_are_drawn_in_any_number_and_order(scenes, tasks, counts):
    family = small_modus(sources(scenes, "depth"), f"tasks={{{tasks}}}")
    drawn = [family.tasks.choose(visit, visit.rng()) for visit in visits_of(family, 300)]
    given = [[choices[0].modality.name for choices in each[:-1]] for each in drawn]
    assert set(map(len, given)) == counts and all(len(set(g)) == len(g) for g in given)
    others = set(family.registry) - {"text", "depth"}
    assert {names[0] for names in given} == {names[-1] for names in given} == others


def test_conditions_follow_their_weights(scenes):
    weighted = sources(scenes, "depth", conditions={"rgb": 3, "mosaic": 1})
    family = small_modus(weighted, "tasks.max_conditions=1")
    drawn = (family.tasks.choose(visit, visit.rng()) for visit in visits_of(family, 1000))
    assert Counter(each[0][0].modality.name for each in drawn)["rgb"] == pytest.approx(750, abs=45)


def test_the_planned_length_is_the_packed_one(scenes):
    tasks = "tasks={max_conditions: 4, condition_instructions: true, target_instructions: true}"
    family = small_modus(sources(scenes, *TARGETS), tasks)
    for visit in visits_of(family, 80):
        batch = family.collate([family.encode(visit.read())])
        assert len(batch.stream.positions) == family.cost(visit).tokens
        counted = [name for name, count in family.counts(batch).items() if count]
        assert counted == [family.recipe.slots()[visit.settings.target].owner]


@pytest.mark.parametrize("reduction", ["modalities", "none", "square"])
def test_each_token_takes_its_softmax_over_its_own_alphabet(scenes, reduction):
    settings = f"text={{reduction: {reduction}, reweight_coordinates: true}}"
    family = small_modus(sources(scenes, *TARGETS), settings)
    vocabulary, model = family.vocabulary, starting_model(family, scale=10)
    samples = [family.encode(visit.read()) for visit in visits_of(family, 16)]
    scales, losses, weights = vocabulary.coordinate_scales(), {}, {}
    for *given, target in (sample for sample in samples if isinstance(sample[-1], Text)):
        alone, clean = family.prepare(family.collate([[*given, Text(target.ids, "causal")]]))
        tagged = family.collate([[*given, target]]).stream
        rows = len(tagged.ids) - len(target.ids) + torch.from_numpy(target.loss_at)
        stream = tagged._replace(outputs=rows, labels=None)
        logits = model(stream, alone.patches, clean.noised(alone.images)).text
        own = vocabulary.alphabets.get(target.modality, np.arange(vocabulary.text_size)).tolist()
        for row, label in zip(logits, target.labels, strict=True):
            alphabet = own if label in own else list(range(vocabulary.size))
            loss = -F.log_softmax(row[alphabet], dim=0)[alphabet.index(label)] * scales[label]
            weight = len(logits) ** -0.5 if reduction == "square" else 1
            losses[target.modality] = losses.get(target.modality, 0) + weight * loss.item()
            weights[target.modality] = weights.get(target.modality, 0) + weight
    expected = sum(losses.values()) / sum(weights.values())
    if reduction == "modalities":
        expected = np.mean([losses[name] / weights[name] for name in losses])

    batch = family.collate(samples)
    sums, counts = family.losses(model, family.prepare(batch)).sums, family.counts(batch)
    shares = family.loss_weights(counts)
    assert set(losses) == {"caption", "det", "objects", "mosaic"}
    ours = sum(shares[name] * sums[name].item() / counts[name] for name in losses)
    assert ours == pytest.approx(family.recipe.text.weight * expected, rel=1e-4)
    assert [shares[name] for name in ("rgb", "depth", "seg", "edges")] == [1 / 3] * 3 + [0]


def test_the_nth_code_adds_the_nth_row_and_markers_add_nothing(scenes):
    family = small_modus(sources(scenes, "mosaic", conditions=["caption"]), KEPT)
    model, (visit,) = starting_model(family), visits_of(family, 1)
    stream = family.collate([family.encode(visit.read())]).stream
    added = model.embed_ids(stream) - model.language_model.model.embed_tokens(stream.ids)
    torch.testing.assert_close(added[-10:-1], model.mosaic_pos_embed.embedding.data)
    assert not added[:-10].any() and not added[-1].any()


def test_latents_are_normalised_by_modality_and_restored(scenes):
    statistics = "model.modalities.depth={latent_mean: [1, 0, 0], latent_std: [2, 2, 4]}"
    given = sources(scenes, "depth", conditions=["rgb"])
    plain, family = (small_modus(given, KEPT, statistics, f"flow.normalize={on}") for on in "ny")
    sample = family.encode(visits_of(family, 1)[0].read())
    (rgb, depth), (same, normalised) = (
        each.prepare(each.collate([sample]))[1].latents.chunk(2) for each in (plain, family)
    )
    assert torch.equal(rgb, same)
    expected = (depth.view(-1, 3) - torch.tensor([1, 0, 0])) / torch.tensor([2, 2, 4])
    torch.testing.assert_close(normalised.view(-1, 3), expected)
    restored = family.decode_latents(normalised, (6, 6), "depth")
    assert isinstance(sample[-1], Latents) and np.array_equal(restored, sample[-1].canvas.pixels)


@pytest.mark.parametrize(
    ("settings", "quartiles"),
    [
        ({"timesteps": "logit_norm"}, [0.337, 0.5, 0.663]),
        ({"timesteps": "mode"}, [0.25, 0.5, 0.75]),
        ({"timesteps": "mode", "mode_scale": 1.29}, [0.384, 0.5, 0.616]),
        ({"timesteps": "linear"}, [0.5, 0.707, 0.866]),
        ({"timesteps": "pure_noise", "shift": 3}, [1, 1, 1]),
        ({"timesteps": "mix", "mix_uniform": 0.6}, [0.417, 0.833, 1]),
        ({"timesteps": "mode", "shift": 3}, [0.5, 0.75, 0.9]),
    ],
)
def test_the_timestep_samplers(settings, quartiles):
    drawn = map(
        sample_time,
        itertools.repeat(FlowSection(**settings), 8000),
        itertools.repeat(np.random.default_rng(0)),
    )
    assert np.quantile([1 - t for t in drawn], [0.25, 0.5, 0.75]) == pytest.approx(
        quartiles, abs=0.02
    )


def test_a_source_gets_its_share_though_most_rows_lack_its_target(tmp_path):
    rows = [ROW | {"grounding": None if number % 3 else ROW["grounding"]} for number in range(30)]
    parquet.write_table(pa.Table.from_pylist(rows), path := tmp_path / "rows.parquet")
    shares = {"det": 0.135, "depth": 0.5, "caption": 0.365}
    listed = [{"path": str(path), "target": t, "weight": share} for t, share in shares.items()]
    planner = build_planner(small_modus(f"data.sources={json.dumps(listed)}"))
    steps = list(itertools.islice(planner.steps(planner.start), 60))
    counts = Counter(visit.settings.target for step in steps for visit in step.visits)
    assert not any(step.skipped for step in steps)
    found = {target: count / counts.total() for target, count in counts.items()}
    assert found == pytest.approx(shares, rel=0.02)
    with pytest.raises(UserError, match=r"no row of .* has edges"):
        build_planner(small_modus(sources(path, "edges")))
