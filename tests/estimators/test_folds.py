import numpy as np
import plain_estimators as plain
import pytest
from plain_estimators import dataset, example

import offline_eval as oe


@pytest.mark.parametrize("folds", [1, 2, 5])
def test_split_tmis_is_the_mean_over_folds(folds):
    runs, _, target = example(0, n=53, cut=0.1)
    expected = np.mean([plain.direct_method(own, target, 0.9) for own in plain.dealt(runs, folds)])
    estimator = oe.SplitTMIS(folds, pooling="none", unseen="zero")
    result = estimator.evaluate(dataset(runs, 3, 2, horizon=4), target, 0.9)
    assert (result.estimator, result.value) == ("SplitTMIS", pytest.approx(expected, abs=1e-10))


def test_double_rl_equals_the_plain_loop():
    runs, _, target = example(0, n=401, end=0.1)
    result = oe.DoubleRL(pooling="none").evaluate(dataset(runs, 3, 2, horizon=4), target, 0.9)
    assert result.value == pytest.approx(plain.double_rl(runs, target, 0.9), abs=1e-10)


def test_marginal_importance_sampling_on_counted_ratios_is_tmis():
    runs, _, target = example(0, n=30)
    ratios = plain.marginal_ratios(runs, target)
    earned = [ratios[t, s, a] * r for run in runs for t, (s, a, r, _) in enumerate(run.steps)]
    result = oe.TMIS(pooling="none", unseen="zero").evaluate(dataset(runs, 3, 2, horizon=4), target)
    assert result.value == pytest.approx(sum(earned) / len(runs), abs=1e-10)


@pytest.mark.parametrize("estimator", [oe.SplitTMIS, oe.DoubleRL])
def test_more_folds_than_episodes(estimator):
    runs, _, target = example(0, n=3)
    with pytest.raises(oe.InputError, match="4 folds need as many episodes, not 3"):
        estimator(folds=4).evaluate(dataset(runs, 3, 2, horizon=4), target)


@pytest.mark.parametrize("estimator", [oe.SplitTMIS, oe.DR, oe.DoubleRL])
def test_a_logger_that_alternates_its_actions_does_not_split_them_between_folds(estimator):
    actions, ones = np.arange(400) % 2, np.ones(400)
    data = oe.Dataset.from_arrays(
        states=0 * ones,
        actions=actions,
        rewards=actions,
        action_probs=ones / 2,
        lengths=ones,
        terminated=ones,
        n_states=1,
        n_actions=2,
    )
    assert estimator().evaluate(data, [[0.25, 0.75]]).value == pytest.approx(0.75)
