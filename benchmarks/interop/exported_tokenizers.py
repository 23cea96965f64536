"""Loads each text family's exported tokenizer under transformers 4, and compares its ids with ours.

That version goes into an environment of its own. Each family trains for one step, with bytes as
tokens and with SmolLM2's vocabulary from the Hub.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
FAMILIES = ("nanovlm", "llada2", "bagel", "llada_o", "modus")
OF_QWEN = ("bagel", "modus")  # whose loaders name its slow tokenizer
TEXTS = (
    "A red circle on white.",
    "  It's 1.50 for 12345 apples,\n\nisn't it?\t",
    "naïve café 日本語 🙂",
    "<|im_start|>user\nHi<|im_end|>",
)
CHAT = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "4"}]


def facts(tokenizer) -> dict:
    return {
        "texts": [tokenizer.encode(text, add_special_tokens=False) for text in TEXTS],
        "vocabulary": tokenizer.get_vocab(),
        "chat": tokenizer.chat_template and tokenizer.apply_chat_template(CHAT, tokenize=False),
    }


def print_facts(loader: str, folder: str) -> None:
    import transformers

    print(json.dumps(facts(getattr(transformers, loader).from_pretrained(folder))))


def write_qwen_tokenizer(folder: str) -> None:
    """As it lies in BAGEL's repository, but with a vocabulary that needs no large download."""
    from huggingface_hub import hf_hub_download
    from transformers import Qwen2TokenizerFast

    files = [hf_hub_download(SMOLLM2, name) for name in ("vocab.json", "merges.txt")]
    Qwen2TokenizerFast(*files).save_pretrained(folder)


def in_old_environment(python: Path, function, *arguments: object) -> str:
    command = [python, "-m", __spec__.name, "--call", function.__name__, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stdout if done.returncode == 0 else sys.exit(done.stderr)


def compare(work: Path, version: str) -> None:
    from benchmarks.commands import DS_TRAIN, timed
    from ds_train.checkpoint.format import Checkpoint
    from ds_train.data.records.tokenizers import open_tokenizer

    timed(sys.executable, "-m", "venv", work / "env")
    python = work / "env/bin/python"
    timed(python, "-m", "pip", "install", "-q", f"transformers=={version}", "jinja2")
    in_old_environment(python, write_qwen_tokenizer, work / "qwen")
    differing = 0
    for family in FAMILIES:
        real = work / "qwen" if family in OF_QWEN else SMOLLM2
        for kind, location in (("bytes", "builtin"), ("SmolLM2", real)):
            run, out = (work / f"{family}-{kind}-{name}" for name in ("run", "export"))
            briefly = ["train.steps=1", "sample.prompts=[]", f"model.tokenizer={location}"]
            briefly += ["validation.generated=0"] * (family == "modus")
            timed(*DS_TRAIN, "train", f"{family}/tiny", *briefly, f"run.dir={run}", quiet=True)
            timed(*DS_TRAIN, "export", run, out, quiet=True)
            ours = facts(open_tokenizer("", str(Checkpoint.find(run).files_for(family))))
            for loader in ["AutoTokenizer", *["Qwen2Tokenizer"] * (family in OF_QWEN)]:
                theirs = json.loads(in_old_environment(python, print_facts, loader, out))
                wrong = [name for name in ours if ours[name] != theirs[name]]
                differing += bool(wrong)
                verdict = f"OTHER {', '.join(wrong)}" if wrong else "the same ids"
                print(f"{family:8} {kind:8} {loader:15} {verdict}", flush=True)
    sys.exit(bool(differing))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transformers", default="4.49.0")
    parser.add_argument("--work", type=Path, default=Path("runs/exported-tokenizers"))
    parser.add_argument("--call", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        return globals()[options.call[0]](*options.call[1:])
    from benchmarks.commands import new_folder

    compare(new_folder(options.work), options.transformers)


if __name__ == "__main__":
    main()
