import numpy as np
import pytest
from gymnasium import spaces

from offline_eval import InputError, TabularPolicy

Q = np.array([[1.0, 3.0, 3.0], [0.0, -1.0, -np.inf]])


def test_greedy_takes_the_first_best_action_and_epsilon_spreads_over_all():
    assert TabularPolicy.greedy(Q).probs.tolist() == [[0, 1, 0], [1, 0, 0]]
    assert TabularPolicy.epsilon_greedy(Q, 0.3).probs[0] == pytest.approx([0.1, 0.8, 0.1])


def test_softmax_does_not_overflow():
    probs = TabularPolicy.softmax(Q + 1e4, temperature=2).probs
    assert probs[1] == pytest.approx([1 / (1 + np.exp(-0.5)), 1 / (1 + np.exp(0.5)), 0])


def test_a_table_of_actions_may_change_with_the_step_and_leave_states_out():
    policy = TabularPolicy.from_actions([[0, -1], [1, 1]], 2)
    assert policy.horizon == 2
    assert policy.probs.tolist() == [[[1, 0], [0, 0]], [[0, 1], [0, 1]]]


def test_a_dict_gives_an_action_or_probabilities_for_each_observation():
    observations = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2)])
    choices = {(0, 0): 6, (0, 1): [0.25, 0.75], (1, 1): {5: 1.0}}
    policy = TabularPolicy.from_dict(choices, observations, spaces.Discrete(2, start=5))
    assert policy.probs.tolist() == [[0, 1], [0.25, 0.75], [0, 0], [1, 0]]


def test_a_callable_is_tabulated_unless_it_samples():
    assert TabularPolicy.from_callable(lambda s: s % 2, 3, 2).probs[:, 1].tolist() == [0, 1, 0]
    rng = np.random.default_rng(0)
    with pytest.raises(InputError, match="must return its action probabilities"):
        TabularPolicy.from_callable(lambda _: int(rng.random() < 0.05), 3, 2)


def test_the_table_is_a_frozen_copy_with_float32_rounding_removed():
    table = np.full((1, 3), 1 / 3, dtype=np.float32)
    policy = TabularPolicy(table)
    table[0] = 0
    assert policy.probs.sum() == pytest.approx(1, abs=1e-15)
    assert not policy.probs.flags.writeable


def test_sampling_follows_the_row():
    policy, rng = TabularPolicy([[0.2, 0.0, 0.8]]), np.random.default_rng(0)
    shares = np.bincount([policy.sample(0, rng) for _ in range(4000)]) / 4000
    assert shares[1] == 0
    assert shares[0] == pytest.approx(0.2, abs=4 * np.sqrt(0.16 / 4000))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([[1, 0], [0.5, 0.4]], r"state 1 is not probabilities.*0\.9"),
        ([[[1, 0]], [[1.5, -0.5]]], "state 0 of step 1 is not probabilities"),
        ([[np.nan, 1]], "not probabilities"),
        ([[np.inf, 0]], "not probabilities"),
        ([[0, 0]], "undefined at every state"),
        ([0.5, 0.5], r"shape \(S, A\) or \(H, S, A\), not \(2,\)"),
        ([["left", "right"]], "array of numbers"),
    ],
)
def test_a_table_that_is_not_a_policy_is_refused(table, message):
    with pytest.raises(InputError, match=message):
        TabularPolicy(table)


def test_an_action_out_of_range_is_named():
    with pytest.raises(InputError, match="state 1 is 2, not one of 0…1"):
        TabularPolicy.from_actions([0, 2], 2)
