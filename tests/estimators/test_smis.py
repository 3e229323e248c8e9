import numpy as np
import plain_estimators as plain
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_estimators import Run, dataset, example

import offline_eval as oe


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 10_000),
    n=st.integers(1, 40),
    cut=st.sampled_from([0, 0.2]),
    horizon=st.integers(1, 4),
    two_loggers=st.booleans(),
)
def test_equals_the_plain_loop(seed, n, cut, horizon, two_loggers):
    runs, _, target = example(seed, n, cut=cut)
    runs += example(seed + 1, n)[0] if two_loggers else []
    result = oe.SMIS().evaluate(dataset(runs, 3, 2), target, 0.9, horizon)
    assert result.value == pytest.approx(plain.smis(runs, target[:horizon], 0.9), abs=1e-10)


def test_one_step_in_one_state_has_the_standard_error_of_importance_sampling():
    rng = np.random.default_rng(0)
    chances = rng.uniform(0.2, 0.8, 200)
    actions = rng.random(200) < chances
    probs, rewards = np.where(actions, chances, 1 - chances), rng.normal(3, 1, 200)
    runs = [Run([(0, *step)], True) for step in zip(actions, rewards, probs, strict=True)]
    terms = np.where(actions, 0.7, 0.3) / probs * rewards
    result = oe.SMIS().evaluate(dataset(runs, 1, 2, horizon=1), [[0.3, 0.7]])
    assert result.stderr == pytest.approx(terms.std(ddof=1) / np.sqrt(200))


def test_an_unknown_final_state_still_says_that_the_episode_went_on():
    step = (0, 0, 1.0, 1.0)
    runs = [Run([step], True), Run([step], False), Run([step], False), Run([step, step], False)]
    assert oe.SMIS().evaluate(dataset(runs, 1, 1, horizon=2), [[1]]).value == pytest.approx(1.75)
