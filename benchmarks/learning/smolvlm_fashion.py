"""The steps of docs/how-to/evaluate.md: SmolVLM-256M on Fashion-MNIST, before and after LoRA.

Stock transformers then answers the test questions from the export, without ds_train.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from PIL import Image

from benchmarks.commands import DS_TRAIN, new_folder, read_lines, timed
from benchmarks.interop.exports import without_ds_train

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
BASE = "HuggingFaceTB/SmolVLM-256M-Instruct"
TARGET_GAIN, TARGET_SECONDS = 0.2, 45 * 60


@torch.no_grad()
def stock_answers(folder: Path, table: Path) -> list[str]:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(folder)
    processor, answers = AutoProcessor.from_pretrained(folder), []
    for row in read_lines(table):
        content = [{"type": "image"}, {"type": "text", "text": row["question"]}]
        messages = [{"role": "user", "content": content}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        image = Image.open(table.with_name(row["image"]))
        inputs = processor(text=text, images=[image], return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=128)[0, inputs["input_ids"].shape[1] :]
        answers.append(processor.decode(ids, skip_special_tokens=True).strip())
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default="runs/benchmark-smolvlm-fashion")
    work = new_folder(parser.parse_args().work)
    steps = [
        [sys.executable, EXAMPLES / "fashion_questions.py", "fashion"],
        [*DS_TRAIN, "eval", BASE, "fashion/test.jsonl", "images.max_side=512"],
        [*DS_TRAIN, "train", EXAMPLES / "fashion.yaml"],
        [*DS_TRAIN, "eval", "runs/fashion", "fashion/test.jsonl"],
    ]
    seconds = [timed(*step, cwd=work) for step in steps]
    before, after = (
        json.loads((work / f"evals/test-{n}/results.json").read_text())["accuracy"] for n in (1, 2)
    )
    timed(*DS_TRAIN, "export", "runs/fashion", "model", "--format", "transformers", cwd=work)
    theirs = without_ds_train(stock_answers, work / "model", work / "fashion/test.jsonl")
    ours = [line["prediction"] for line in read_lines(work / "evals/test-2/predictions.jsonl")]
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    print(f"accuracy {before:.0%} -> {after:.0%} (target +{100 * TARGET_GAIN:.0f} points)")
    print(f"{' + '.join(f'{each:.0f}' for each in seconds)} s (target {TARGET_SECONDS} s)")
    print(f"transformers gives the same answer to {same} of {len(ours)}")
    sys.exit(after - before < TARGET_GAIN or sum(seconds) > TARGET_SECONDS or ours != theirs)


if __name__ == "__main__":
    main()
