"""The validation loss of llada2/tiny with and without complementary masks, at equal FLOPs."""

import itertools
import logging
import statistics

import ds_train
from benchmarks.commands import new_folder
from benchmarks.stages.runs import parser_of, train
from ds_train.data.dataset import open_sources
from ds_train.data.planner import Planner
from ds_train.families import load_family, load_recipe

RECIPE, STEPS = "llada2/tiny", 600
SETTINGS = ["diffusion.noise=[0, 1]", "validation.every=0"]  # which the inverse mask has too


def flops_of_a_step(*overrides: str) -> float:
    family = load_family(load_recipe(RECIPE, [*SETTINGS, *overrides]))
    planner = Planner(family.recipe, open_sources(family.recipe.data, measurer=family), family.cost)
    return statistics.fmean(
        family.flops(family.collate([family.encode(visit.read()) for visit in plan.visits]))
        for plan in itertools.islice(planner.steps(planner.start), 20)
    )


def main() -> None:
    parser = parser_of(__doc__, "complementary")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    work, budget = new_folder(arguments.work), STEPS * flops_of_a_step()
    logging.disable(logging.INFO)
    for is_on in (False, True):
        key, losses = f"diffusion.complementary={is_on}", []
        steps = round(budget / flops_of_a_step(key))
        for seed in range(arguments.seeds):
            own = [key, f"train.steps={steps}", f"run.seed={seed}"]
            run = train(RECIPE, work / f"{is_on}-{seed}", *SETTINGS, *own)
            alike = {"metrics": "loss", "out": run / "scores"}  # both under the same masks
            result = ds_train.evaluate(run, "validation", "diffusion.complementary=true", **alike)
            losses.append(result["loss/answer"])
        listed = ", ".join(f"{loss:.4f}" for loss in losses)
        print(f"{key}: {steps} steps, loss/answer {statistics.fmean(losses):.4f} ({listed})")


if __name__ == "__main__":
    main()
