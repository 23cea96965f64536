"""The memory that `ds-train check` expects of each LoRA recipe, on long samples.

The large models are built from their published sizes, as shapes alone. Only SmolVLM's config and
tokenizer are downloaded.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

from diffusers import AutoencoderKL
from PIL import Image
from transformers import AutoTokenizer, Gemma2Config

from ds_train.check.command import check
from ds_train.engine.layout.hardware import GIB
from ds_train.preflight import preflight

GPU_GIB = {"lumina": 24, "nanovlm": 8, "llada2": 40, "bagel": 48, "llada_o": 48, "modus": 48}
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def write_encoders(work: Path) -> None:
    """Configs of the shapes of Gemma-2-2B, which are transformers' defaults, and of FLUX's VAE."""
    Gemma2Config().save_pretrained(work / "gemma")
    AutoTokenizer.from_pretrained(SMOLVLM).save_pretrained(work / "gemma")
    AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        latent_channels=16,
    ).save_config(work / "vae")


def write_source(work: Path, name: str, record: dict[str, str], **keys: str) -> str:
    path = work / f"{name}.jsonl"
    path.write_text(f"{json.dumps(record)}\n" * 16)
    return f"data.sources={json.dumps([{'path': str(path), **keys}])}"


def stand_ins(work: Path) -> dict[str, list[str]]:
    write_encoders(work)
    Image.new("RGB", (1024, 1024)).save(work / "a.png")
    scratch, vae = "model.init_from=null", f"encoders.vae.path={work / 'vae'}"
    edit = {"src_img": "a.png", "edited_img": "a.png", "instruction": "x" * 2500}
    edits = write_source(work, "edits", edit)
    depths = write_source(work, "depths", {"rgb": "a.png", "depth": "a.png"}, target="depth")
    return {
        "lumina": [
            write_source(work, "pictures", {"image": "a.png", "caption": "word " * 300}),
            f"encoders.text.path={work / 'gemma'}",
            vae,
        ],
        "nanovlm": [
            write_source(work, "talk", {"image": "a.png", "question": "?", "answer": "a " * 200})
        ],
        "llada2": [
            write_source(work, "sums", {"question": "?", "answer": "x" * 1900}),
            "validation.sources=[]",
            scratch,
        ],
        "bagel": [edits, scratch, vae],
        "llada_o": [edits, scratch, vae],
        "modus": [depths, scratch, vae, "model.language.vocabulary=196840"],
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        overrides = stand_ins(work := Path(folder))
        for family in sys.argv[1:] or GPU_GIB:
            recipe, zero = preflight(f"{family}/lora", [*overrides[family], f"run.dir={work}"])
            with contextlib.redirect_stdout(None):
                need = check(recipe, zero, 1, GPU_GIB[family], 0, 0, None).need
            tokens = need.tokens
            print(
                f"{family}/lora: {need.sketch.count(True) / 1e6:,.1f}M trained, "
                f"{need.sketch.count(False) / 1e6:,.0f}M frozen, {need.on_gpu / GIB:.1f} GiB at "
                f"{tokens:,} tokens; it {'fits' if need.fits else 'does not fit'} in "
                f"{GPU_GIB[family]} GiB"
            )
            items = (f"{item.name} {item.num_bytes / GIB:.1f}" for item in need.items)
            print("  " + ", ".join([*items, *need.gaps]), flush=True)


if __name__ == "__main__":
    main()
