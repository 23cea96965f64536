"""Finds the fastest layout that fits a device's memory.

Recomputing costs up to a third more work, so as little of it as fits comes first. The memory that
is left goes to keeping the weights at hand, and then to the micro-batch. Where GPUs would wait
for their links, a model of the step's time chooses among the layouts that fit.
"""

import bisect
import math
from collections.abc import Iterator
from dataclasses import replace

from ds_train.distributed import devices
from ds_train.distributed.choice import Choice, Recompute
from ds_train.distributed.layout.hardware import in_bytes
from ds_train.distributed.layout.memory import Estimator, MemoryEstimate
from ds_train.distributed.layout.meta_model import MetaModel
from ds_train.distributed.layout.speed import in_time, predict
from ds_train.nn.experts import routed_experts
from ds_train.recipe.zero.config import is_offloaded

CAREFUL_TOKENS = 16_384  # without an estimate, and at most on a CPU
_MOST_TOKENS = 65_536  # more gain nothing, as their matmuls dwarf the cost of launching them
_LEVELS = 12  # of each kind of recomputation. Trying one takes seconds for a large model
_NEGLIGIBLE = 0.01  # of a device's memory
_NOTABLE = 0.25  # the time of ZeRO's traffic, over that of the kernels
CLEAR_GAIN = 1.1


def fit_to_memory(estimator: Estimator, careful: Choice) -> tuple[Choice, list[str]]:
    """Changes what is open of `careful`, and gives the reasons."""
    recipe, gpus = estimator.recipe, estimator.gpus
    train = recipe.train
    keys = (train.micro_batch_tokens, train.activation_checkpointing, recipe.deepspeed)
    groups = _expert_groups(estimator, careful)
    if "auto" not in keys and len(groups) == 1:
        if not estimator.zero.may_keep_gathered(gpus.count):
            return careful, []
        dtype = devices.DTYPES[estimator.precision]
        meta_model = MetaModel.of(estimator.family, recipe.lora, dtype, careful.experts)
        if meta_model.num_bytes < _NEGLIGIBLE * gpus.room:  # which spares small models the estimate
            return replace(careful, keeps_gathered=True), [_gathering(True, meta_model)]

    smallest = _smallest(estimator, careful)
    if gaps := estimator.need(smallest).gaps:
        return careful, [f"careful settings, as the memory estimate leaves out: {gaps[0]}"]
    need = rival = plain = _computing_least(estimator, smallest)
    for size in groups if not gpus.is_cpu and gpus.count > 1 else ():
        rival, need = need, _fastest(estimator, need, replace(smallest, experts=size))
    return need.choice, [*_for_groups(estimator, need, rival), *_reasons(estimator, need, plain)]


def _expert_groups(estimator: Estimator, careful: Choice) -> list[int]:
    """A group that is wider than a host would send its tokens over the network."""
    gpus, is_open = estimator.gpus, estimator.recipe.parallel.experts == "auto"
    if not is_open or gpus.is_cpu or gpus.count == 1 or estimator.zero.against_experts():
        return [careful.experts]
    counts = [each.num_experts for each in routed_experts(estimator.meta_model.model).values()]
    return sorted({1, math.gcd(gpus.count, gpus.per_host, *counts)}) if counts else [1]


def _computing_least(estimator: Estimator, smallest: Choice) -> MemoryEstimate:
    need = _with_largest_micro_batch(estimator, _with_least_recomputation(estimator, smallest))
    # They halve what a micro-batch sends, and so are worth at most twice as many micro-batches.
    half = max(need.choice.micro_batch_tokens // 2, smallest.micro_batch_tokens)
    for faster in _with_weights_at_hand(estimator, need.choice) if need.fits else ():
        halved = replace(faster, micro_batch_tokens=half)
        if estimator.need(faster).fits or estimator.need(halved).fits:
            return _with_largest_micro_batch(estimator, halved)
    return need


def _fastest(estimator: Estimator, plain: MemoryEstimate, smallest: Choice) -> MemoryEstimate:
    """The time is only a model's, so another layout must be clearly faster than the plain one."""
    speed = predict(estimator, plain)
    if plain.fits and speed.waiting < _NOTABLE * speed.working and not plain.offloaded:
        return plain
    starts = [smallest]
    if plain.offloaded and smallest.deepspeed and smallest.experts != plain.choice.experts:
        starts.append(replace(smallest, deepspeed=plain.choice.deepspeed))
    layouts = (each for start in starts for each in (start, *_sending_less(estimator, start)))
    others = [need for layout in layouts for need in _roughly_fitted(estimator, layout)]
    if not others:
        return plain
    best = min(others, key=lambda each: predict(estimator, each).seconds).choice
    levels = [replace(best, recompute=each) for each in _levels(estimator, best)]
    need = estimator.need(_first_fitting(estimator, levels) or best)
    is_clear = speed.seconds >= CLEAR_GAIN * predict(estimator, need).seconds
    return need if is_clear or not plain.fits else plain


def _roughly_fitted(estimator: Estimator, smallest: Choice) -> Iterator[MemoryEstimate]:
    """With the largest micro-batch that fits, when all blocks are recomputed alike."""
    levels = _levels(estimator, smallest)
    alike = [each for each in levels if not any(each) or max(each) == max(levels[-1])]
    for recompute in alike:
        need = _with_largest_micro_batch(estimator, replace(smallest, recompute=recompute))
        if need.fits:
            yield need
            if need.choice.micro_batch_tokens >= _most_useful_tokens(estimator):
                return


def _smallest(estimator: Estimator, choice: Choice) -> Choice:
    """One sample at a time, without recomputation and at stage 3, as far as those are open."""
    recipe = estimator.recipe
    if recipe.train.micro_batch_tokens == "auto":
        choice = replace(choice, micro_batch_tokens=max(estimator.workload.survey.longest, 1))
    if recipe.train.activation_checkpointing == "auto":
        choice = replace(choice, recompute=Recompute())
    return replace(choice, deepspeed="zero3") if recipe.deepspeed == "auto" else choice


def _with_least_recomputation(estimator: Estimator, smallest: Choice) -> Choice:
    """`deepspeed: auto` offloads only if no recomputation is enough. If nothing is, the leanest."""
    train = estimator.recipe.train
    levels = _levels(estimator, smallest)
    may_offload = smallest.deepspeed and not estimator.gpus.is_cpu
    for name in ["zero3", "zero3_offload"] if may_offload else [smallest.deepspeed]:
        leanest = replace(smallest, deepspeed=name, recompute=levels[-1])
        wanted = leanest
        offloads_weights = is_offloaded(estimator.zero.named(name).values, "param")
        if offloads_weights and train.micro_batch_tokens == "auto":
            # Each micro-batch fetches all weights from the host, which costs more than recomputing.
            tokens = max(_most_useful_tokens(estimator), smallest.micro_batch_tokens)
            wanted = replace(leanest, micro_batch_tokens=tokens)
        if found := _first_fitting(estimator, [replace(wanted, recompute=each) for each in levels]):
            return found
        if estimator.need(leanest).fits:
            break
    return leanest


def _first_fitting(estimator: Estimator, ever_leaner: list[Choice]) -> Choice | None:
    def fits(choice: Choice) -> bool:
        return estimator.need(choice).fits

    if fits(ever_leaner[0]):
        return ever_leaner[0]
    if not fits(ever_leaner[-1]):
        return None
    return ever_leaner[bisect.bisect(ever_leaner, False, 1, len(ever_leaner) - 1, key=fits)]


def _levels(estimator: Estimator, choice: Choice) -> list[Recompute]:
    """From the quickest to the leanest."""
    train = estimator.recipe.train
    if train.activation_checkpointing != "auto":
        return [choice.recompute]
    total = estimator.num_blocks
    counts = sorted({math.ceil(total * level / _LEVELS) for level in range(1, _LEVELS + 1)} - {0})
    # Around eager blocks it rules out flex attention, and SDPA takes a mask in thousands of tiles.
    is_flex = train.attention == "auto" and not estimator.gpus.is_cpu
    loses_flex = is_flex and not choice.compile and estimator.has_attention_masks
    if loses_flex or not choice.may_be_selective(train):
        return [Recompute(), *(Recompute(full=count) for count in counts)]
    selective = (Recompute(selective=count) for count in counts)
    return [Recompute(), *selective, *(Recompute(count, total - count) for count in counts)]


def _with_largest_micro_batch(estimator: Estimator, small: Choice) -> MemoryEstimate:
    need = estimator.need(small)
    if estimator.recipe.train.micro_batch_tokens != "auto" or not need.fits:
        return need
    tokens = most = _most_useful_tokens(estimator)
    while tokens > small.micro_batch_tokens:
        if (larger := estimator.need(replace(small, micro_batch_tokens=tokens))).fits:
            if tokens == most and larger.fitting_tokens >= most:
                return larger
            # Samples of other lengths could fill what these have left of the limit.
            counted = max(larger.tokens, small.micro_batch_tokens)
            return estimator.need(replace(small, micro_batch_tokens=counted))
        tokens = min(larger.fitting_tokens, int(0.95 * larger.tokens))
    return need


def _most_useful_tokens(estimator: Estimator) -> int:
    most = CAREFUL_TOKENS if estimator.gpus.is_cpu else _MOST_TOKENS
    return min(estimator.workload.whole_share(estimator.gpus.count), most)


def _with_weights_at_hand(estimator: Estimator, choice: Choice) -> list[Choice]:
    """Layouts that gather no weights between micro-batches, the quickest first."""
    if choice.deepspeed == "zero3":
        names = ("zero1", "zero2") if choice.experts == 1 else ("zero2",)
        return [replace(choice, deepspeed=name) for name in names]
    if estimator.zero.named(choice.deepspeed).may_keep_gathered(estimator.gpus.count):
        return [replace(choice, keeps_gathered=True)]
    return []


def _sending_less(estimator: Estimator, choice: Choice) -> list[Choice]:
    layouts = _with_weights_at_hand(estimator, choice)
    if choice.deepspeed == "zero3":
        layouts.append(replace(choice, keeps_gathered=True))
        if estimator.gpus.hosts > 1 and choice.experts == 1:
            layouts.append(replace(choice, deepspeed="zero3_hybrid"))
    return layouts


def _for_groups(estimator: Estimator, need: MemoryEstimate, rival: MemoryEstimate) -> Iterator[str]:
    """`rival` is the best layout without expert groups."""
    if need.choice.experts != rival.choice.experts:
        why = "the weights and their gradients take less room"
        if rival.fits:
            ours, theirs = (in_time(predict(estimator, each).seconds) for each in (need, rival))
            why = f"a step is predicted to take {ours}, against {theirs}"
        yield f"experts over {need.choice.experts} GPUs: {why}"


def _reasons(estimator: Estimator, need: MemoryEstimate, plain: MemoryEstimate) -> Iterator[str]:
    recipe, choice = estimator.recipe, need.choice
    if choice.deepspeed:
        why = "the GPUs cannot hold the state" if need.offloaded else "the fastest stage that fits"
        yield f"{choice.deepspeed}: {why}"
    is_open = choice.keeps_gathered or not choice.deepspeed
    if is_open and need.zero.may_keep_gathered(need.gpus.count):
        yield _gathering(choice.keeps_gathered, need.meta_model)
    if recipe.train.activation_checkpointing == "auto":
        why = "the least that fits" if any(choice.recompute) else "the activations fit"
        if any(choice.recompute) and need is not plain:
            why = "the least that leaves room to send less"
        if any(choice.recompute) and need.offloaded and recipe.train.micro_batch_tokens == "auto":
            why = "larger micro-batches fetch the offloaded state less often"
        what = _recomputation(choice.recompute, estimator.num_blocks)
        yield f"{what}: {why if need.fits else 'the leanest'}"
    if recipe.train.micro_batch_tokens == "auto":
        tokens, why = choice.micro_batch_tokens, "the most that fit"
        if tokens >= estimator.workload.whole_share(need.gpus.count):
            why = "a rank's whole share of a step"
        elif tokens >= _most_useful_tokens(estimator):
            why = "more would gain nothing"
        yield f"micro-batches of up to {tokens:,} tokens: {why if need.fits else 'one sample'}"
    verdict = "" if need.fits else ", so it may run out"
    yield f"about {in_bytes(need.on_gpu)} of a usable {in_bytes(need.gpus.room)} in all{verdict}"


def _gathering(is_kept: bool, meta_model: MetaModel) -> str:
    size = in_bytes(meta_model.num_bytes)
    if is_kept:
        return f"weights stay gathered through a step: there is room for their {size}"
    return f"weights are gathered block by block: there is no room to spare for their {size}"


def _recomputation(recompute: Recompute, total: int) -> str:
    parts = [f"{kind} in {count}" for kind, count in recompute._asdict().items() if count]
    if not parts:
        return "no activation checkpointing"
    return f"activation checkpointing, {' and '.join(parts)} of {total} blocks"
