"""Compares the first logged loss of nanovlm/smolvlm with stock transformers', then describes an
image with `ds-train sample`. The default image is the Tux Paint project's."""

import argparse
import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.commands import DS_TRAIN, new_folder, read_lines, timed
from ds_train.data.records.images import decode_image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TURNS = (
    ("What animal is this?", "It is a zebra, seen from the side."),
    ("Name its 2 colours.", "Black and white."),
)
TOLERANCE = 1e-4


def conversation() -> list[dict]:
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}]}
        for turn in TURNS
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]
    messages[0]["content"].insert(0, {"type": "image"})
    return messages


@torch.no_grad()
def stock_loss(path: Path) -> tuple[float, int]:
    processor, messages = AutoProcessor.from_pretrained(MODEL), conversation()
    image = decode_image(path.read_bytes())

    def inputs(count: int, add_generation_prompt: bool = False) -> dict:
        text = processor.apply_chat_template(
            messages[:count], add_generation_prompt=add_generation_prompt
        )
        return processor(text=text, images=[image], return_tensors="pt")

    whole = inputs(len(messages))
    labels = torch.full_like(whole["input_ids"], -100)
    for answer in range(1, len(messages), 2):
        span = slice(
            inputs(answer, True)["input_ids"].shape[1], inputs(answer + 1)["input_ids"].shape[1]
        )
        labels[:, span] = whole["input_ids"][:, span]
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    return model(**whole, labels=labels).loss.item(), labels.shape[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--image", type=Path, default="/usr/share/tuxpaint/stamps/animals/mammals/equines/zebra.png"
    )
    parser.add_argument("--work", type=Path, default="runs/benchmark-smolvlm")
    arguments = parser.parse_args()
    work, path = new_folder(arguments.work), arguments.image.absolute()
    (work / "talk.jsonl").write_text(json.dumps({"messages": conversation(), "image": str(path)}))
    overrides = [
        "data.sources=[talk.jsonl]",
        "data.workers=0",
        "train.precision=fp32",
        "run.dir=run",
    ]
    timed(*DS_TRAIN, "train", "nanovlm/smolvlm", *overrides, "--nproc=1", cwd=work)
    (ours,) = read_lines(work / "run/metrics.jsonl")
    theirs, length = stock_loss(path)
    print(f"ours {ours['loss']:.7f} over {ours['tokens']} tokens; stock {theirs:.7f} over {length}")

    question = ("--image", path, "--prompt", "Describe this picture in one sentence.")
    timed(*DS_TRAIN, "sample", MODEL, *question, "--out", "answers", cwd=work)
    sys.exit(abs(ours["loss"] - theirs) > TOLERANCE)


if __name__ == "__main__":
    main()
