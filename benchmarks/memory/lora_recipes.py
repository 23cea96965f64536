"""What `auto` chooses for each LoRA recipe on the GPU that it is meant for, and the memory needed.

The models are built from their published sizes, as shapes alone, and the samples are long ones.
"""

import argparse

from benchmarks.counts.plan import Plan
from benchmarks.counts.stand_ins import StandIns, scratch_folder
from ds_train.distributed.layout.hardware import GIB

GPU_GIB = {
    "lumina": {"lora": 24, "subject": 24, "dpo": 24},
    "nanovlm": {"lora": 8, "dpo": 8},
    "llada2": {"lora": 40, "qlora": 24, "lora21": 40, "dpo": 40},
    **{family: {"lora": 48, "qlora": 24, "dpo": 48} for family in ("bagel", "llada_o", "modus")},
}


def report(name: str, plan: Plan) -> None:
    need = plan.need
    print(
        f"{name}: {need.meta_model.count(True) / 1e6:,.1f}M trained, "
        f"{need.meta_model.count(False) / 1e6:,.0f}M frozen, {need.on_gpu / GIB:.1f} GiB at "
        f"{need.tokens:,} tokens; it {'fits' if need.fits else 'does not fit'} in "
        f"{need.gpus.gib:g} GiB"
    )
    items = ", ".join(f"{item.name} {item.num_bytes / GIB:.1f}" for item in need.items)
    print("".join(f"  {line}\n" for line in [items, *plan.reasons]), end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="by default, all")
    families = parser.parse_args().families or list(GPU_GIB)
    if unknown := [family for family in families if family not in GPU_GIB]:
        parser.error(f"{unknown[0]} has no LoRA recipe. These have: {', '.join(GPU_GIB)}.")
    with scratch_folder() as folder:
        stand_ins = StandIns(folder)
        for family in families:
            for variant, gib in GPU_GIB[family].items():
                name = f"{family}/{variant}"
                report(name, Plan.of(name, stand_ins.overrides(name), 1, gib))


if __name__ == "__main__":
    main()
