"""`builtin:sorting`: questions that are strings of digits, answered by those digits in order.

Runs resume on this table, so what a version writes must never change.
"""

import json
import random
from pathlib import Path

from filelock import FileLock

from ds_train.files import cache_dir, replacing

SORTING_VERSION = 1
NUM_CASES = 20_000
LENGTHS = range(5, 11)


def sorting_table() -> Path:
    file = cache_dir() / f"sorting-v{SORTING_VERSION}.jsonl"
    with FileLock(file.with_suffix(".lock")):  # one rank writes, and the others wait
        if not file.exists():
            records = ({"question": q, "answer": "".join(sorted(q))} for q in _questions())
            with replacing(file) as scratch:
                scratch.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def _questions() -> list[str]:
    # `random()` is the one method whose values Python keeps the same across releases.
    draw = random.Random(0).random
    distinct: dict[str, None] = {}
    while len(distinct) < NUM_CASES:
        length = LENGTHS[int(draw() * len(LENGTHS))]
        distinct["".join(str(int(draw() * 10)) for _ in range(length))] = None
    return list(distinct)
