import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from hypothesis import given
from hypothesis import strategies as st
from logs import random_policy, toy

import offline_eval as oe

S, A, H = 3, 2, 3


@pytest.mark.parametrize(
    ("env_id", "options", "horizon", "optimal", "uniform"),
    [  # From a separate solver, to the digits given.
        ("FrozenLake-v1", {}, None, "0.744190", "0.013940"),
        ("FrozenLake8x8-v1", {}, None, "0.913220", "0.001901"),
        ("Taxi-v4", {}, None, "7.93", "-771.091"),
        ("Taxi-v4", {"is_rainy": True}, None, "3.954575", "-772.517"),
        ("CliffWalking-v1", {}, 100, "-13", "-1083.003"),
        ("CliffWalkingSlippery-v1", {}, 100, "-63.0134", "-1083.003"),
    ],
)
def test_known_values(env_id, options, horizon, optimal, uniform):
    mdp = toy(env_id, horizon, **options)
    policies = mdp.optimal_policy(), oe.TabularPolicy.uniform(mdp.n_states, mdp.n_actions)
    for policy, expected in zip(policies, (optimal, uniform), strict=True):
        assert f"{mdp.value(policy):.{len(expected.partition('.')[2])}f}" == expected


def tiny(seed, stationary=False):
    """Dense arrays of a model whose rewards depend on the next state, and whose last state ends."""
    rng = np.random.default_rng(seed)
    shape = (S, A) if stationary else (H, S, A)
    transitions, rewards = rng.dirichlet(np.ones(S), shape), rng.normal(size=(*shape, S))
    start, terminal = rng.dirichlet(np.ones(S)), np.arange(S) == S - 1
    arrays = {"transitions": transitions, "rewards": rewards, "start": start}
    return oe.TabularMDP.from_arrays(**arrays, horizon=H, terminal=terminal), arrays


def trajectories(arrays, policy):
    """Every trajectory's probability, and its steps (t, s, a, s')."""
    transitions = np.broadcast_to(arrays["transitions"], (H, S, A, S))

    def extend(chance, steps, state):
        t = len(steps)
        for a, following in itertools.product(range(A), range(S)):
            step = (t, state, a, following)
            longer = chance * policy.at(t)[state, a] * transitions[step], [*steps, step]
            yield from [longer] if following == S - 1 or t == H - 1 else extend(*longer, following)

    return [x for state in range(S) for x in extend(arrays["start"][state], [], state)]


@given(st.integers(0, 1000), st.sampled_from([1.0, 0.8, 0.0]))
def test_value_variance_and_occupancy_equal_those_of_all_trajectories(seed, gamma):
    mdp, arrays = tiny(seed)
    policy = random_policy(mdp, seed, per_step=True)
    occupancy, moments = np.zeros((H, S, A)), np.zeros(2)
    for chance, steps in trajectories(arrays, policy):
        earned = sum(gamma ** step[0] * arrays["rewards"][step] for step in steps)
        moments += chance * np.array([earned, earned**2])
        for step in steps:
            occupancy[step[:3]] += chance
    assert mdp.value(policy, gamma) == pytest.approx(moments[0])
    assert mdp.monte_carlo_variance(policy, gamma) == pytest.approx(moments[1] - moments[0] ** 2)
    assert mdp.occupancy(policy) == pytest.approx(occupancy)
    q = mdp.q_values(policy, gamma)
    assert (q * policy.probs).sum(axis=2) == pytest.approx(mdp.state_values(policy, gamma)[:-1])


@pytest.mark.parametrize("stationary", [False, True])
def test_the_bound_is_the_variance_of_the_efficient_influence_function(stationary):
    mdp, arrays = tiny(1, stationary)
    target, behavior, gamma = random_policy(mdp, 2), random_policy(mdp, 3), 0.9
    wanted, logged = mdp.occupancy(target), mdp.occupancy(behavior)
    v, q = mdp.state_values(target, gamma), mdp.q_values(target, gamma)
    rewards = np.broadcast_to(arrays["rewards"], (H, S, A, S))

    def influence(t, s, a, following):
        pool = range(H) if stationary else [t]
        onward = [0 if following == S - 1 else gamma * v[u + 1, following] for u in range(H)]
        surprise = [rewards[u, s, a, following] + onward[u] - q[u, s, a] for u in range(H)]
        total = sum(gamma**u * wanted[u, s, a] * surprise[u] for u in pool)
        return total / sum(logged[u, s, a] for u in pool)

    value, variance = mdp.value(target, gamma), 0
    for chance, steps in trajectories(arrays, behavior):
        variance += chance * (v[0, steps[0][1]] - value + sum(influence(*x) for x in steps)) ** 2
    bound = mdp.cramer_rao_bound(target, behavior, gamma, stationary=stationary)
    assert bound == pytest.approx(variance)


def test_the_optimal_policy_beats_every_deterministic_one():
    mdp, _ = tiny(4)
    tables = itertools.product(range(A), repeat=H * S)
    policies = (oe.TabularPolicy.from_actions(np.reshape(x, (H, S)), A) for x in tables)
    best = max(mdp.value(policy, 0.7) for policy in policies)
    assert mdp.value(mdp.optimal_policy(0.7), 0.7) == pytest.approx(best)


def test_the_bound_is_infinite_where_the_logger_never_goes():
    mdp, _ = tiny(5)
    first, second = (oe.TabularPolicy.from_actions([a] * S, A) for a in range(A))
    assert mdp.cramer_rao_bound(first, second) == np.inf


def test_a_policy_may_be_undefined_only_where_it_never_acts():
    lake = toy("FrozenLake-v1")
    table = np.full((16, 4), 0.25)
    table[[5, 7, 11, 12, 15]] = 0
    assert lake.value(table) == pytest.approx(0.013940, abs=1e-6)
    table[6] = np.nan
    with pytest.raises(oe.InputError, match="state 6, where it has to act at step 3"):
        lake.value(table)


class Windy(FrozenLakeEnv):
    def step(self, action):
        return super().step(0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gym.make("Taxi-v4", fickle_passenger=True), "fickle_passenger"),
        (lambda: gym.make("Blackjack-v1"), "no transition table"),
        (lambda: gym.make("CliffWalking-v1"), "no time limit"),
        (lambda: gym.wrappers.TransformReward(gym.make("Taxi-v4"), abs), "TransformReward"),
        (Windy, "its own step"),
        (lambda: "FrozenPond-v1", "FrozenPond"),
    ],
)
def test_an_environment_whose_table_is_not_its_model_is_refused(make, message):
    with pytest.raises(oe.InputError, match=message):
        oe.TabularMDP.from_env(make())


def test_a_policy_or_a_model_that_does_not_fit_is_refused():
    mdp, arrays = tiny(0)
    with pytest.raises(oe.InputError, match="4 states, but there are 3"):
        mdp.value(oe.TabularPolicy.uniform(4, A))
    with pytest.raises(oe.InputError, match="covers 2 steps, but the horizon is 3"):
        mdp.value(np.full((2, S, A), 0.5))
    with pytest.raises(oe.InputError, match=r"sum to 0\.5, not 1"):
        oe.TabularMDP.from_arrays(**arrays | {"transitions": arrays["transitions"] / 2}, horizon=H)
