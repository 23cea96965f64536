"""Many of NumPy's generators side by side, for the first few draws of each.

Making one generator takes as long as all the rest of planning a sample. These arrays follow its
published algorithms (`SeedSequence`, PCG64 and Lemire's bounded integers) and give the same values.
"""

from collections.abc import Callable, Sequence

import numpy as np

_LOW = np.uint64(2**32 - 1)
_POOL_WORDS = 4
_MULTIPLIER = np.uint64(0x2360ED051FC65DA4), np.uint64(0x4385DF649FCCF645)  # high and low half


class Generators:
    """Generator i is `np.random.default_rng((*prefix, ends[i]))`, for ends below 2**32.

    A draw advances only the generators `among`, which are distinct.
    """

    def __init__(self, prefix: Sequence[int], ends: np.ndarray) -> None:
        words = [
            np.full(len(ends), (number >> shift) % 2**32, np.uint32)
            for number in prefix
            for shift in range(0, number.bit_length() or 1, 32)
        ]
        high, low, stream_high, stream_low = _seeds([*words, ends.astype(np.uint32)])
        self._increment = stream_high << 1 | stream_low >> 63, stream_low << 1 | 1
        self._high, self._low = _advanced(*_sum((high, low), self._increment), self._increment)
        self._spare = np.full(len(ends), -1)  # the unused half of a draw of 64 bits

    def random(self, among: np.ndarray) -> np.ndarray:
        return (self._bits(among) >> 11) / 2**53

    def integers(self, among: np.ndarray, limits: np.ndarray | int) -> np.ndarray:
        """From 0 to below each limit, which is less than 2**31."""
        limits, values = np.broadcast_to(limits, among.shape), np.zeros(len(among), np.int64)
        waiting = np.flatnonzero(limits > 1)
        while len(waiting):
            scaled = self._half(among[waiting]) * limits[waiting]
            values[waiting] = scaled >> 32
            waiting = waiting[scaled % 2**32 < 2**32 % limits[waiting]]  # these would be biased
        return values

    def _half(self, among: np.ndarray) -> np.ndarray:
        halves = self._spare[among]
        self._spare[among] = -1
        bits = self._bits(lacking := among[halves < 0])
        halves[halves < 0], self._spare[lacking] = bits & _LOW, bits >> 32
        return halves

    def _bits(self, among: np.ndarray) -> np.ndarray:
        increment = self._increment[0][among], self._increment[1][among]
        high, low = _advanced(self._high[among], self._low[among], increment)
        self._high[among], self._low[among] = high, low
        folded, turn = high ^ low, high >> 58
        return folded >> turn | folded << (64 - turn & 63)


_Wide = tuple[np.ndarray, np.ndarray]  # the high and the low halves of numbers of 128 bits


def _sum(first: _Wide, second: _Wide) -> _Wide:
    low = first[1] + second[1]
    return first[0] + second[0] + (low < first[1]), low


def _advanced(high: np.ndarray, low: np.ndarray, increment: _Wide) -> _Wide:
    by_high, by_low = _MULTIPLIER
    upper, lower = low >> 32, low & _LOW
    middle = upper * (by_low & _LOW) + (lower * (by_low & _LOW) >> 32)
    other_middle = lower * (by_low >> 32) + (middle & _LOW)
    carry = upper * (by_low >> 32) + (middle >> 32) + (other_middle >> 32)
    return _sum((carry + high * by_low + low * by_high, low * by_low), increment)


def _seeds(words: list[np.ndarray]) -> list[np.ndarray]:
    """From words of 32 bits to four of 64."""
    words = words + [np.zeros_like(words[0])] * (_POOL_WORDS - len(words))
    hashed = _hasher(0x43B0D7E5, 0x931E8875)
    pool = [hashed(word) for word in words[:_POOL_WORDS]]
    for source, word in enumerate(words):
        for target in (n for n in range(_POOL_WORDS) if n != source):
            added = hashed(pool[source] if source < _POOL_WORDS else word)
            mixed = 0xCA01F9DD * pool[target] - 0x4973F715 * added
            pool[target] = mixed ^ mixed >> 16
    hashed = _hasher(0x8B51F9DD, 0x58F38DED)
    halves = [hashed(word).astype(np.uint64) for word in pool * 2]
    return [low | high << 32 for low, high in zip(halves[::2], halves[1::2], strict=True)]


def _hasher(key: int, growth: int) -> Callable[[np.ndarray], np.ndarray]:
    """Each call uses the next key."""

    def hashed(words: np.ndarray) -> np.ndarray:
        nonlocal key
        words, key = words ^ key, key * growth % 2**32
        words = words * key
        return words ^ words >> 16

    return hashed
