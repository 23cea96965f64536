"""The README's quick start, in Python. Arguments such as train.steps=200 change the recipe."""

import sys

import ds_train

run = ds_train.fit("lumina/tiny", *sys.argv[1:])
print(f"loss {run.metrics[0]['loss']:.3f} -> {run.metrics[-1]['loss']:.3f}")

model = ds_train.load(run)
triangle, square = model.generate(["a green triangle on black", "a red square on white"])
triangle.save(run.path / "triangle.png")
square.save(run.path / "square.png")
print(f"The images are in {run}.")
