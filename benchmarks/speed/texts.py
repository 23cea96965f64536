"""Seeded questions and answers of made-up words, which are as long as GSM8K's."""

import numpy as np

Row = dict[str, str]
NUM_ROWS = 300
# Fitted to GSM8K's training set: the logarithms of a question's words, and of its answer's.
_LOG_WORDS_MEAN = (3.74, 3.81)
_LOG_WORDS_COVARIANCE = ((0.135, 0.097), (0.097, 0.288))
# With these, a word costs as many tokens as GSM8K's, under a tokenizer that is trained on the rows.
_LEXICON_SIZE, _ZIPF_EXPONENT = 6000, 0.95
_WORDS_PER_EQUATION = 20
_SYLLABLES = [consonant + vowel for consonant in "bdfghklmnprstvwz" for vowel in "aeiou"]


def generate_rows(count: int = NUM_ROWS) -> list[Row]:
    rng = np.random.default_rng(0)
    lexicon = ["".join(rng.choice(_SYLLABLES, rng.integers(1, 6))) for _ in range(_LEXICON_SIZE)]
    frequencies = np.arange(1, _LEXICON_SIZE + 1) ** -_ZIPF_EXPONENT
    frequencies /= frequencies.sum()
    normal = rng.standard_normal((count, 2))
    normal = (normal - normal.mean(0)) / normal.std(0)  # or so few rows would miss the mean
    logarithms = _LOG_WORDS_MEAN + normal @ np.linalg.cholesky(_LOG_WORDS_COVARIANCE).T
    rows = []
    for lengths in np.exp(logarithms).round().astype(int):
        question, answer = (rng.choice(lexicon, n, p=frequencies).tolist() for n in lengths)
        for place in range(len(answer) - 1, -1, -_WORDS_PER_EQUATION):
            answer[place] = _equation(*rng.integers(2, 100, 2))
        rows.append({"question": " ".join(question) + "?", "answer": " ".join(answer)})
    return rows


def _equation(first: int, second: int) -> str:
    """One word of many tokens, as GSM8K's answers have for each step."""
    return f"<<{first}*{second}={first * second}>>{first * second}.\n"
