import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import offline_eval as oe
from offline_eval.tabular.simulation import Categorical, mean_length

weights = st.lists(st.integers(0, 4), min_size=1, max_size=9).filter(any)


class Fixed:
    """A generator whose next uniform numbers are known."""

    def __init__(self, uniform):
        self.uniform = uniform

    def random(self, size=None):
        return self.uniform


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(weights, min_size=1, max_size=5))
def test_an_even_grid_of_uniform_numbers_draws_each_entry_in_proportion(rows):
    probs = [np.divide(row, sum(row)) for row in rows]
    widths = np.array([len(row) for row in rows])
    ragged = Categorical.from_rows(np.concatenate(probs), widths)
    table = Categorical.from_table(np.array([np.pad(p, (0, 9 - len(p))) for p in probs]))
    for index, row in enumerate(rows):
        grid = (np.arange(sum(row)) + 0.5) / sum(row)
        for sampler, first in ((ragged, widths[:index].sum()), (table, 9 * index)):
            expected = (first + np.repeat(np.arange(len(row)), row)).tolist()
            assert sampler.draw(np.full(len(grid), index), Fixed(grid)).tolist() == expected
            assert [sampler.draw_one(index, Fixed(u)) for u in grid] == expected


def test_the_extreme_uniform_numbers_never_draw_an_impossible_entry():
    sampler = Categorical.from_table(np.array([[0, *[0.1] * 10, 0]]))
    extremes = Fixed(np.array([0, np.nextafter(1, 0)]))
    assert sampler.draw(np.zeros(2, dtype=int), extremes).tolist() == [1, 10]


def test_mean_length_is_geometric_and_ignores_a_trap_out_of_reach():
    transitions = [[[0.75, 0.25, 0]], [[0, 1, 0]], [[0, 0, 1]]]
    mdp = oe.TabularMDP.from_arrays(
        transitions=transitions,
        rewards=np.zeros((3, 1)),
        start=[1, 0, 0],
        horizon=1,
        terminal=[0, 1, 0],
    )
    assert mean_length(mdp, oe.TabularPolicy.uniform(3, 1)) == pytest.approx(4)
