import pytest

from benchmarks.speed_cases.timing import Failure, check_same_training


@pytest.mark.parametrize("change", [{"loss": 2.01}, {"grad_norm": 0.51}, {"grad_norm": None}])
def test_the_benchmark_refuses_sides_that_train_differently(change):
    line = {"loss": 2.0, "grad_norm": 0.5}
    assert check_same_training([line] * 3, [line] * 3, "fp32") == 0
    with pytest.raises(Failure, match="at step 3"):
        check_same_training([line, line, line | change], [line] * 3, "fp32")
