"""Whether DPO changes what three tiny models generate, for prompts that it was not trained on."""

import itertools
import random
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

import ds_train
from benchmarks.commands import new_folder
from benchmarks.stages.runs import parser_of, train, write_lines
from ds_train.data.sources.builtin.scenes import BACKGROUNDS, COLORS, SHAPES, Scene

PREFERRED, SAMPLES = "red", 198  # the starting model draws green unless it is told otherwise
TUNING = ["preference={}", "schedule={kind: constant, warmup_steps: 5}", "log.every=10"]
Shares = dict[str, float]


def lumina(work: Path) -> list[Shares]:
    """Each pair is one scene in two colours, under a caption that names neither."""
    base, rng = train("lumina/tiny", work / "base"), random.Random(0)
    for number in range(256):
        scene = Scene.numbered(number)
        other = rng.choice(sorted(COLORS.keys() - {PREFERRED}))
        for side, color in (("chosen", PREFERRED), ("rejected", other)):
            (work / "pairs" / side).mkdir(parents=True, exist_ok=True)
            replace(scene, color=color).render().save(work / f"pairs/{side}/{number}.png")
        (work / f"pairs/{number}.txt").write_text(f"a {scene.shape} on {scene.background}")
    own = ["train.steps=150", "optimizer.lr=3e-4", "captions.dropout=0", "ema.decay=0.9"]
    own.append("preference.beta=100")  # 2,500 keeps it too near a model that never draws red
    own += [f"data.sources=[{work / 'pairs'}]", f"model={{init_from: {base}, init_ema: true}}"]
    tuned = train("lumina/tiny", work / "tuned", *TUNING, *own)

    asked = [*itertools.product(SHAPES, BACKGROUNDS)] * (SAMPLES // 9)
    results = []
    for run in (base, tuned):
        images = ds_train.load(run).generate([f"a {shape} on {back}" for shape, back in asked])
        rows = np.array(images[:54]).reshape(6, 9, 24, 24, 3).swapaxes(1, 2)
        Image.fromarray(rows.reshape(144, 216, 3)).save(work / f"{run.name}.png")
        found = nearest_scenes(images)
        as_asked = [(s.shape, s.background) == each for s, each in zip(found, asked, strict=True)]
        preferred = np.mean([scene.color == PREFERRED for scene in found])
        results.append({"preferred": preferred, "shape and background as asked": np.mean(as_asked)})
    return results


def nearest_scenes(images: list[Image.Image]) -> list[Scene]:
    numbered = map(Scene.numbered, range(5000))
    scenes = list({scene: None for scene in numbered if scene.size == (48, 48)})
    drawn = np.array([scene.render().resize(images[0].size) for scene in scenes], float)
    distances = (((drawn - np.array(image)) ** 2).sum(axis=(1, 2, 3)) for image in images)
    return [scenes[each.argmin()] for each in distances]


def llada2(work: Path) -> list[Shares]:
    """Asked for a pet, it has learned to name a rat as often as a cat."""
    numbers = map(str, random.Random(0).sample(range(10**4, 10**5), 2000 + SAMPLES))
    cases = [({"prompt": f"Pet {n}?"}, "a rat", "a cat") for n in numbers]
    return answers("llada2/tiny", work, cases, "diffusion.block_size=8")


def nanovlm(work: Path) -> list[Shares]:
    """Shown a scene, it has learned to choose either of two letters."""
    cases = []
    for number in range(1000 + SAMPLES):
        Scene.numbered(number).render().save(file := work / f"{number}.png")
        cases.append(({"prompt": "A or B?", "image": str(file)}, "B", "A"))
    return answers("nanovlm/tiny", work, cases)


def answers(recipe: str, work: Path, cases: list[tuple[dict, str, str]], *own: str) -> list[Shares]:
    seen, unseen = cases[:-SAMPLES], cases[-SAMPLES:]
    both = (prompt | {"answer": answer} for prompt, *two in seen for answer in two)
    pairs = (prompt | {"chosen": chosen, "rejected": other} for prompt, chosen, other in seen)
    source = f"data.sources=[{write_lines(work / 'both.jsonl', both)}]"
    base = train(recipe, work / "base", *own, source, "train.steps=600")
    source = f"data.sources=[{write_lines(work / 'pairs.jsonl', pairs)}]"
    tuning = [*TUNING, f"model.init_from={base}", "train.steps=150", "optimizer.lr=3e-4"]
    results = []
    for run in (base, train(recipe, work / "tuned", *own, source, *tuning)):
        written = ds_train.load(run, "sample.temperature=1").generate(
            [prompt | {"seed": seed} for seed, (prompt, *_) in enumerate(unseen)]
        )
        hits = [[text == a for a in two] for text, (_, *two) in zip(written, unseen, strict=True)]
        results.append(dict(zip(("preferred", "other"), np.mean(hits, axis=0), strict=True)))
    return results


CASES: dict[str, tuple[Callable[[Path], list[Shares]], float]] = {
    "lumina": (lumina, 0.8),
    "llada2": (llada2, 0.9),
    "nanovlm": (nanovlm, 0.9),
}


def main() -> None:
    parser = parser_of(__doc__, "preference")
    parser.add_argument("--family", choices=CASES, nargs="+", default=CASES)
    arguments, has_missed = parser.parse_args(), False
    for family in arguments.family:
        measure, target = CASES[family]
        before, after = measure(new_folder(arguments.work / family))
        changes = (f"{name} {before[name]:.1%} -> {after[name]:.1%}" for name in after)
        print(f"{family} (target {target:.0%} preferred): {'; '.join(changes)}", flush=True)
        has_missed |= bool(after["preferred"] < target)
    sys.exit(has_missed)


if __name__ == "__main__":
    main()
