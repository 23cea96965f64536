"""Makes the data, tokenizers and models that the tests of the text families need."""

import json
import random

import torch

from ds_train.checkpoint.weights import LazyTensor, stored_tensors
from ds_train.commands.inference.model import load_model
from ds_train.data.planner import StepPlan
from ds_train.trainer.start.weights import initial_weights, open_init_from, with_backbones
from tests.helpers import build_planner, image_bytes

CPU = torch.device("cpu")


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def source(path, **keys):
    return f"data.sources=[{json.dumps({'path': str(path), **keys})}]"


def write_conversations(folder, count, with_images=False):
    """Of one or two turns; with images, each has none, one or two, of any shape."""
    rng, records = random.Random(0), []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        messages = []
        for _ in range(rng.randint(1, 2)):
            word = "".join(rng.choices("abcd", k=rng.randint(1, 9)))
            messages += [
                {"role": "user", "content": word},
                {"role": "assistant", "content": word[::-1]},
            ]
        names = [f"{number}-{n}.png" for n in range(number % 3 if with_images else 0)]
        for name in names:
            color = tuple(rng.choices(range(256), k=3))
            (folder / name).write_bytes(image_bytes(rng.choices([5, 8, 20], k=2), color=color))
        records.append({"messages": messages, "images": names})
    return write_jsonl(folder / "talk.jsonl", records)


def numbered_tokenizer(folder, size, **special):
    """Its tokens are `w0`, `w1` and so on, but for the given special ones: name=(text, id)."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = {number: f"w{number}" for number in range(size)}
    words |= {number: text for text, number in special.values()}
    tokenizer = Tokenizer(models.WordLevel({text: n for n, text in words.items()}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = {name: text for name, (text, _) in special.items()}
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)
    wrapped.chat_template = (
        "{% for m in messages %}{{ 'w1' if m.role == 'user' else 'w2' }} {{ m.content }} "
        "{{ eos_token }} {% endfor %}{% if add_generation_prompt %}w2 {% endif %}"
    )
    wrapped.save_pretrained(folder)
    return folder


def starting_model(family, scale=1):
    """The model as a new run has it. A larger `scale` makes every output depend on its context."""
    model = family.build_model()
    stored = stored_tensors(model)
    shapes = {name: tuple(value.shape) for name, value in stored.items()}
    weights = initial_weights(
        family, open_init_from(family), shapes, dict(model.named_parameters())
    )
    if not family.recipe.model.init_from:
        weights = with_backbones(weights, family.backbones())
    buffers = {name: LazyTensor.of(shapes[name], value.detach) for name, value in stored.items()}
    model = load_model(family, buffers | dict(weights.weights), CPU, torch.float32)
    for parameter in model.parameters():
        parameter.data *= scale if parameter.ndim > 1 else 1
    return model


def first_epoch(family):
    """The encoded samples by key, and the reasons for the skipped ones."""
    planner = build_planner(family)
    plan = planner._take(StepPlan([], [], [], planner.start), planner.epoch_size, float("inf"))
    encoded = {visit.key: family.encode(visit.read()) for visit in plan.visits}
    return encoded, {skip.key: skip.reason for skip in plan.skipped}
