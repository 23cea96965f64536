import random
from decimal import Decimal

import pytest

from ds_train.errors import SkipSample
from ds_train.evaluation.answers import chosen_option, final_number, has_the_option, is_exact

ANIMALS = ["A cat", "a dog", "I do not know"]


@pytest.mark.parametrize(
    ("prediction", "reference", "is_correct"),
    [
        (" Ankle  Boot.\n", "ankle boot", True),
        ("cafe\u0301", "Café", True),
        ("a boot", "boot", False),
        ("-3", "3", False),
        ("1.5", "15", False),
        ("", "!", False),
    ],
)
def test_exact(prediction, reference, is_correct):
    assert is_exact(prediction, reference) == is_correct


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("She has 3 + 4 = <<3+4=7>>7 left.\n#### 7", "7"),
        ("#### 1,234\nQuestion: 5 more", "1234"),
        ("It costs $18.50.", "18.5"),
        ("so -$5", "-5"),
        ("\u22123 degrees", "-3"),
        ("pages 10-15", "15"),
        ("1,2,3", "3"),
        ("about .5", "0.5"),
        ("3/4", "0.75"),
        ("7/0", "0"),
        (r"\boxed{\frac{1}{2}} in 3 steps", "0.5"),
        (r"\boxed{12{,}000}.", "12000"),
        ("#### Step 1\nWe add 2 and 3, which gives 5.", "5"),
        ("#### Solution\nIt is 9.\n#### 9\n10", "9"),
        ("#### 1. Add them\nThat gives 5.", "5"),
        ("none", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == (number and Decimal(number))


@pytest.mark.parametrize("seed", range(5))
def test_a_number_is_read_however_it_is_written(seed):
    rng = random.Random(seed)
    for _ in range(200):
        value = Decimal(rng.randint(-(10**9), 10**9)) / rng.choice([1, 100])
        written = rng.choice([f"{value}", f"{value:,}", f"{value:,.3f}"])
        frame = rng.choice(
            ["#### {}", "Of 12, {} remain.", "**{}**", "\\boxed{{{}}} of 3", "= {}."]
        )
        assert final_number(frame.format(written)) == value


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("b", 1),
        ("(C)", 2),
        ("B. a dog", 1),
        ("A cat.", 0),
        ("A dog", 1),
        ("I do not know", 2),
        ("Not A. The answer is **B**.", 1),
        ("Answer: C", 2),
        ("The answer is B because it barks.", 1),
        ("The answer is A dog", None),
        ("A big one", None),
        ("D", None),
    ],
)
def test_the_chosen_option(text, index):
    assert chosen_option(text, ANIMALS) == index


def test_a_reference_is_a_letter_a_text_or_an_index_but_never_a_guess():
    assert all(has_the_option("B", reference, ANIMALS) for reference in ("B", "a dog", "1"))
    assert has_the_option("B", "A", ["B", "A"]) is False and has_the_option("7", "7", ["5", "7"])
    for reference, options in [("1", ["1", "2"]), ("3", ANIMALS), ("a fish", ANIMALS)]:
        with pytest.raises(SkipSample):
            has_the_option("A", reference, options)
