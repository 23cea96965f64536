import pytest

from ds_train.recipe.train_schema import ScheduleSection
from ds_train.trainer.step import lr_factor


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"warmup_steps": 4, "start": 0.2}, [0.2, 0.4, 0.6, 0.8, 1, 1]),
        ({"kind": "linear", "warmup_steps": 2, "floor": 0.2}, [0, 0.5, 1, 0.8, 0.6, 0.4]),
        ({"kind": "cosine", "warmup_ratio": 0.55, "floor": 0.2}, [0, 1 / 3, 2 / 3, 1, 0.8, 0.4]),
        ({"kind": "linear", "decay_ratio": 0.5, "floor": 0.4}, [1, 0.8, 0.6, 0.4, 0.4, 0.4]),
        ({"kind": "cosine", "warmup_steps": 10}, [0, 0.1, 0.2, 0.3, 0.4, 0.5]),
        ({"kind": "wsd", "warmup_steps": 2}, [0, 0.5, 1, 1, 1, 0.5]),
        ({"kind": "wsd", "stable_ratio": 0.5, "floor": 0.4}, [1, 1, 1, 1, 0.8, 0.6]),
        ({"kind": "cosine", "stable_ratio": 0.5}, [1, 1, 1, 1, 0.75, 0.25]),
    ],
)
def test_rates(settings, expected):
    schedule = ScheduleSection(**settings)
    assert [lr_factor(schedule, update, 6) for update in range(6)] == pytest.approx(expected)
