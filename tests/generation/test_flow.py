import pytest
import torch

from ds_train.generation.flow import solve
from ds_train.objectives import flow
from tests.helpers import decoded

MEAN, SPREAD = 2.0, 0.5
NOISE = torch.linspace(-2, 2, 9, dtype=torch.float64)


def gaussian_velocity(x, t):
    """The exact field that carries N(0, 1) to N(MEAN, SPREAD²), by x -> MEAN + SPREAD x."""
    variance = (t * SPREAD) ** 2 + (1 - t) ** 2
    return MEAN + (t * SPREAD**2 - (1 - t)) / variance * (x - t * MEAN)


def solved(solver, noise, steps, shift):
    def velocity(x, t):
        yield []
        return gaussian_velocity(x, t)

    return decoded(solve(solver, velocity, noise, steps, shift), list)


def error(solver, steps):
    result = solved(solver, NOISE, steps, shift=2)
    return (result - (MEAN + SPREAD * NOISE)).abs().max().item()


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("midpoint", 2), ("rk4", 4)])
def test_solvers_converge_at_their_order(solver, order):
    assert error(solver, 64) < min(1.2 * error(solver, 32) / 2**order, 0.05)


@pytest.mark.parametrize("steps", [1, 2, 12])
def test_dpm_equals_the_diffusers_scheduler(steps):
    from diffusers import DPMSolverMultistepScheduler

    scheduler = DPMSolverMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=6
    )
    scheduler.set_timesteps(steps)
    x = NOISE.float()
    for timestep, sigma in zip(scheduler.timesteps, scheduler.sigmas, strict=False):
        x = scheduler.step(-gaussian_velocity(x, 1 - sigma), timestep, x).prev_sample
    ours = solved("dpm", NOISE.float(), steps, shift=6)
    torch.testing.assert_close(ours, x, atol=1e-4, rtol=0)


def test_errors_are_binned_by_time():
    bins = flow.bin_by_time(torch.tensor([1.0, 2, 4, 8]), torch.tensor([0, 0.24, 0.5, 1]), 4)
    assert bins.tolist() == [[3, 0, 4, 8], [2, 0, 1, 1]]
