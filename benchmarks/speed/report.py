"""Turns timed runs into the printed figures."""

from statistics import mean, median, quantiles

from benchmarks.speed.timing import Run


def values(runs: list[Run], key: str) -> list[float]:
    return [line[key] for run in runs for line in run.timed if key in line]


def with_spread(figures: list[float]) -> str:
    low, middle, high = (_rounded(each) for each in quantiles(figures, method="inclusive"))
    return f"{middle} ({low} to {high})"


def useful_flops(ours: list[Run], peak_flops: float) -> list[float]:
    """Of each timed step. They leave out padding, unseen keys and the frozen encoders."""
    lines = [line for run in ours for line in run.timed if "mfu" in line]
    return [line["mfu"] * line["step_seconds"] * peak_flops for line in lines]


def describe_side(runs: list[Run], unit: str, flops: list[float], matmul_rate: float) -> str:
    parts = [f"{with_spread(values(runs, f'{unit}_per_second'))} {unit}/s"]
    if memory := values(runs, "peak_memory_gib"):
        parts.append(f"peak {max(memory):.2f} GiB")
    if flops:
        steps = zip(flops, values(runs, "step_seconds"), strict=True)
        rate = median(count / seconds for count, seconds in steps)
        parts.append(f"{rate / matmul_rate:.0%} of the matmul rate")
    busy = mean(run.cpu_seconds for run in runs) / mean(values(runs, "step_seconds"))
    return ", ".join([*parts, f"{busy:.2f} cores busy"])


def describe_target(run: Run) -> str:
    return (
        f"{with_spread(values([run], 'step_seconds'))} s a step, "
        f"MFU {median(values([run], 'mfu')):.1%}, "
        f"peak {max(values([run], 'peak_memory_gib')):.1f} GiB"
    )


def _rounded(figure: float) -> str:
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:#.3g}"
