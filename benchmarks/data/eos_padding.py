"""What each kind of EOS padding costs LLaDA2 mini on GSM8K, counted without training.

GSM8K is OpenAI's. The tokenizer is SmolLM2's, which is small and open to all.
"""

import argparse
import itertools
import json

from ds_train.data.dataset import open_sources, visits_in_order
from ds_train.families import load_family, load_recipe

NUM_SAMPLES = 500
FILLS = ("{fill: block}", "{fill: block, fill_blocks: 1}", "{fill: full}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="GSM8K's train.jsonl, in place of the Hub")
    arguments = parser.parse_args()
    overrides = ["model={init_from: null, tokenizer: HuggingFaceTB/SmolLM2-135M}"]
    overrides += [f"data.sources={json.dumps([arguments.data])}"] if arguments.data else []
    for fill in FILLS:
        family = load_family(load_recipe("llada2/mini", [*overrides, f"diffusion={fill}"]))
        visits = visits_in_order(open_sources(family.recipe.data, measurer=family))
        samples = [family.encode(visit.read()) for visit in itertools.islice(visits, NUM_SAMPLES)]
        batch = family.collate(samples)
        counts = family.counts(batch)
        print(
            f"{fill}: {len(batch.pack.ids) / NUM_SAMPLES:,.0f} rows and "
            f"{family.flops(batch) / NUM_SAMPLES / 1e12:.1f} TFLOP per sample; "
            f"{counts['fill'] / (counts['answer'] + counts['fill']):.0%} of the targets are padding"
        )


if __name__ == "__main__":
    main()
