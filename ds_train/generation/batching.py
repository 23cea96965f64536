"""Continuous batching: many prompts share each forward pass, and none of them can tell.

What is done for one prompt is written as a generator, a `Decoding`. It yields what it wants of the
model, is sent the replies, and returns its output. So it reads as though it had the model to
itself, and keeps its own random numbers and KV cache.
"""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar, cast

T = TypeVar("T")


class Request(Protocol):
    @property
    def tokens(self) -> int:
        """That it holds on the device, cached or new."""


Decoding = Generator[Sequence[Any], Sequence[Any], T]
"""It yields the `Request`s of its next forward pass, such as one for each branch of guidance."""
Serve = Callable[[Sequence[Any]], Sequence[Any]]
"""Calls the model once, for any number of requests, even none. Returns a reply to each."""
AnyRank = Callable[[Sequence[bool]], Sequence[bool]]
"""For each flag, whether it is set on any of the ranks whose forward passes run in lock-step."""


def alone(flags: Sequence[bool]) -> Sequence[bool]:
    return flags


def counting_passes(decoding: Decoding[T]) -> Decoding[tuple[T, int]]:
    passes, replies = 0, cast(Any, None)
    while True:
        try:
            requests = decoding.send(replies)
        except StopIteration as end:
            return end.value, passes
        del replies  # and with them the logits
        passes, replies = passes + 1, (yield requests)


def run_batched(
    decodings: Iterable[Decoding[T]],
    serve: Serve,
    batch_size: int,
    batch_tokens: float,
    any_rank: AnyRank = alone,
) -> Iterator[T]:
    """Their outputs, in order and as they come. One that ends makes room for the next at once."""
    waiting, outputs = enumerate(decodings), dict[int, T]()
    running: dict[int, tuple[Decoding[T], Sequence[Request]]] = {}  # the oldest first

    def advance(number: int, decoding: Decoding[T], replies: Any) -> None:
        try:
            running[number] = decoding, decoding.send(replies)
        except StopIteration as end:
            running.pop(number, None)
            outputs[number] = end.value

    def sizes() -> list[int]:
        return [sum(each.tokens for each in requests) for _, requests in running.values()]

    first_unseen = 0
    while True:
        while len(running) < batch_size and sum(sizes()) < batch_tokens:
            if (started := next(waiting, None)) is None:
                break
            advance(*started, None)
        while first_unseen in outputs:
            yield outputs.pop(first_unseen)
            first_unseen += 1
        # A rank that has finished goes on with empty passes, as ZeRO-3 needs it for its weights.
        if not any_rank([bool(running)])[0]:
            return
        # Caches grow. The youngest then pause, and the oldest runs whatever its size.
        fitting = sum(total <= batch_tokens for total in itertools.accumulate(sizes()))
        batch = list(running.items())[: max(fitting, 1)]
        replies = iter(serve([each for _, (_, requests) in batch for each in requests]))
        for number, (decoding, requests) in batch:
            advance(number, decoding, list(itertools.islice(replies, len(requests))))
        del batch, replies  # and with them the logits, and the caches that have been replaced
