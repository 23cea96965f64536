import pytest

from ds_train.data.records.buckets import grids_within, nearest_bucket


@pytest.mark.parametrize("max_aspect", [1, 1.5, 4, 64])
def test_grids_are_those_of_the_whole_walk(max_aspect):
    for budget in range(1, 300):
        columns, rows, walk = budget, 1, []
        while columns:
            walk.append((columns, rows))
            fits = columns * (rows + 1) <= budget
            columns, rows = (columns, rows + 1) if fits else (columns - 1, rows)
        expected = [grid for grid in walk if max(grid) <= max_aspect * min(grid)]
        assert list(grids_within(budget, max_aspect)) == expected


def test_ties_go_to_the_larger_bucket():
    assert nearest_bucket((7, 7), ((48, 48), (80, 80), (16, 16), (96, 48))) == (80, 80)
