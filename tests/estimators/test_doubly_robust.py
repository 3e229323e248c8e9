import numpy as np
import plain_estimators as plain
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plain_estimators import Run, dataset, example
from scipy.optimize import minimize

import offline_eval as oe


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 10_000),
    end=st.sampled_from([0, 0.3]),
    gamma=st.sampled_from([0.8, 1]),
    per_step=st.tuples(st.booleans(), st.booleans()),
    deterministic=st.booleans(),
)
def test_a_given_q_equals_the_plain_loop(seed, end, gamma, per_step, deterministic):
    runs, _, target = example(seed, n=20, end=end)
    tables = (
        target.round() if deterministic else target,
        np.random.default_rng(seed).random((4, 3, 2)),
    )
    policy, q = (table if own else table[0] for table, own in zip(tables, per_step, strict=True))
    target, table = plain.every_step(policy, 4), plain.every_step(q, 4)
    for estimator in (oe.DR, oe.WDR):
        returns = plain.j_step_returns(runs, target, gamma, lambda _: table, estimator is oe.WDR)
        result = estimator(q=q).evaluate(dataset(runs, 3, 2, horizon=4), policy, gamma)
        assert result.value == pytest.approx(returns[:, -1].sum(), abs=1e-10)


@pytest.mark.parametrize("estimator", [oe.DR, oe.WDR])
@pytest.mark.parametrize("folds", [1, 2, 3])
def test_cross_fitting_equals_the_plain_loop(estimator, folds):
    runs, _, target = example(0, n=400, end=0.1)
    place = plain.folds_of(runs, folds)
    others = [[r for i, r in enumerate(runs) if place[i] != fold] or runs for fold in range(folds)]
    tables = [plain.fitted_q(own, target, 0.9) for own in others]
    returns = plain.j_step_returns(
        runs, target, 0.9, lambda i: tables[place[i]], estimator is oe.WDR
    )
    result = estimator(pooling="none", folds=folds).evaluate(dataset(runs, 3, 2), target, 0.9, 4)
    assert result.value == pytest.approx(returns[:, -1].sum(), abs=1e-10)


@pytest.mark.parametrize(("estimator", "reduced"), [(oe.DR, oe.PDIS), (oe.WDR, oe.WPDIS)])
def test_a_zero_q_leaves_per_decision_importance_sampling(estimator, reduced):
    runs, _, target = example(0, cut=0.2)
    data = dataset(runs, 3, 2, horizon=4)
    ours = estimator(q=np.zeros((3, 2))).evaluate(data, target, 0.9)
    theirs = reduced().evaluate(data, target, 0.9)
    assert (ours.value, ours.stderr) == pytest.approx((theirs.value, theirs.stderr))


@pytest.mark.parametrize("estimator", [oe.DR, oe.WDR])
def test_a_cut_is_not_read_as_a_termination(estimator):
    whole, cut = Run([(0, 0, 1.0, 1.0)] * 3, False), Run([(0, 0, 1.0, 1.0)], False)
    data = dataset([whole, cut, cut], 1, 1, horizon=3)
    assert estimator(q=[[[40.0]], [[-7.0]], [[2.0]]]).evaluate(data, [[1]]).value == pytest.approx(
        3
    )


def test_magic_equals_a_plain_blend():
    runs, _, target = example(2, n=200)
    q = plain.fitted_q(runs, target, 0.9) + np.random.default_rng(0).normal(0, 0.4, (4, 3, 2))
    returns = plain.j_step_returns(runs, target, 0.9, lambda _: q, True)
    values = returns.sum(axis=0)
    # Normalising the weights takes each step's mean out of an episode's part in it.
    shares = plain.normalise(plain.weights(runs, target)) / len(runs)
    influences = returns - np.c_[np.zeros(len(runs)), np.cumsum(shares * np.diff(values), axis=1)]
    covariance = np.cov(influences.T) * len(runs)
    bias = np.maximum(abs(values - values[-1]) - 1.6448536 * np.sqrt(covariance[-1, -1]), 0)
    blend = minimize(
        lambda x: 1000 * (x @ covariance @ x + (x @ bias) ** 2),
        np.full(5, 0.2),
        bounds=[(0, 1)] * 5,
        constraints={"type": "eq", "fun": lambda x: x.sum() - 1},
        tol=1e-12,
    ).x
    assert blend.max() < 0.99
    result = oe.MAGIC(q=q).evaluate(dataset(runs, 3, 2, horizon=4), target, 0.9)
    assert result.value == pytest.approx(blend @ values, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"q": np.zeros((2, 3))}, r"q must have shape \(3, 2\) or \(4, 3, 2\), not \(2, 3\)"),
        ({"q": np.zeros((3, 3, 2))}, r"not \(3, 3, 2\)"),
        ({"q": [[np.nan]]}, "q must be finite, but it holds nan"),
        ({"pooling": "some"}, "pooling must be one of .* not 'some'"),
        ({"folds": 0}, "folds must be a whole number of at least 1, not 0"),
    ],
)
def test_bad_options(options, message):
    runs, _, target = example(0)
    with pytest.raises(oe.InputError, match=message):
        oe.DR(**options).evaluate(dataset(runs, 3, 2, horizon=4), target)
