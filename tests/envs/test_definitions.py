"""Each environment against a closed form or another implementation."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text.frozen_lake import MAPS
from hypothesis import given, settings
from hypothesis import strategies as st

import offline_eval as oe
from offline_eval.envs.gridworld import gridworld
from offline_eval.envs.random_mdp import random_mdp
from offline_eval.envs.river_swim import river_swim
from offline_eval.envs.time_varying import time_varying


def make(name, **options):
    return gym.make(f"OfflineEval/{name}-v0", **options).unwrapped


@pytest.mark.parametrize(
    ("name", "options", "target_value"),
    [
        ("ModelWin", {}, 10 * 0.2 * (0.73 - 0.27)),
        ("ModelWin", {"horizon": 5}, 3 * 0.2 * (0.73 - 0.27)),
        ("ModelFail", {}, 0.12 - 0.88),
        ("Graph", {}, 10 * (0.2 - 0.8)),
        ("Graph", {"slip": 0.25, "reward_std": 1.0, "horizon": 4}, 4 * (0.2 - 0.8) * 0.5),
        ("Graph", {"sparse": True}, 0.2 - 0.8),
    ],
)
def test_the_usual_policies_have_opposite_closed_form_values(name, options, target_value):
    env = make(name, **options)
    assert env.value(env.target_policy) == pytest.approx(target_value)
    assert env.value(env.behavior_policy) == pytest.approx(-target_value)


def test_model_fail_offers_no_markov_model():
    with pytest.raises(oe.InputError, match="ModelFail-v0"):
        oe.TabularMDP.from_env("OfflineEval/ModelFail-v0")


@pytest.mark.parametrize("horizon", [4, 25, 100])
def test_time_varying_values(horizon):
    def closed_form(chance):
        return sum(1 - (1 - chance) ** step for step in range(horizon // 2, horizon))

    mdp = time_varying(horizon)
    assert mdp.value(np.full((2, 2), 0.5)) == pytest.approx(closed_form(1 / horizon))
    assert mdp.value(mdp.optimal_policy()) == pytest.approx(closed_form(2 / horizon))


def test_time_varying_flips_a_seeded_coin_at_each_step():
    def movers(seed):
        return time_varying(200, seed).optimal_q()[:-1, 1].argmax(axis=1)

    assert (movers(0) == movers(0)).all()
    assert abs(np.mean(movers(0) == movers(1)) - 0.5) < 4 * 0.5 / np.sqrt(199)


def test_gridworld_on_frozen_lakes_map_is_frozen_lake():
    ours = gridworld(MAPS["8x8"], slip=2 / 3, horizon=200, step_reward=0, pit_reward=0)
    theirs = oe.TabularMDP.from_env("FrozenLake8x8-v1")
    policy = np.random.default_rng(0).dirichlet(np.ones(4), 64)
    assert ours.value(policy) == pytest.approx(theirs.value(policy))
    assert ours.value(ours.optimal_policy()) == pytest.approx(0.913220, abs=1e-6)


def test_gridworld_walls_block_the_way_and_are_drawn():
    env = make("Gridworld", layout="S#G/...", slip=0, step_reward=-1, render_mode="ansi")
    assert env.value(env.mdp.optimal_policy()) == -3 + 1
    env.reset()
    env.step(2)
    assert env.render() == "@#G\n..."
    env.step(1)
    assert env.render() == "S#G\n@.."


def test_river_swim_values():
    mdp = river_swim(3, horizon=30)
    upstream = np.array([[0.4, 0.6, 0], [0.05, 0.6, 0.35], [0, 0.4, 0.6]])
    at_the_end = sum(np.linalg.matrix_power(upstream, step)[0, 2] for step in range(30))
    assert mdp.value([[0, 1]] * 3) == pytest.approx(at_the_end)
    assert mdp.value([[1, 0]] * 3) == pytest.approx(30 * 0.005)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 9), st.integers(1, 3), st.integers(1, 12), st.integers(0, 99))
def test_random_mdp_has_its_branching_and_affine_rewards(n_states, n_actions, branching, seed):
    options = {"branching": branching, "seed": seed}
    mdp = random_mdp(n_states, n_actions, 5, **options)
    assert ((mdp.at(0).transition > 0).sum(axis=1) == min(branching, n_states)).all()
    moved = random_mdp(n_states, n_actions, 5, reward_offset=7, reward_scale=-2, **options)
    uniform = oe.TabularPolicy.uniform(n_states, n_actions)
    assert moved.value(uniform) == pytest.approx(5 * 7 - 2 * mdp.value(uniform))


@pytest.mark.parametrize(
    ("change", "changes"),
    [("never", []), (3, [3]), ([4, 2], [2, 4]), ("every_step", [1, 2, 3, 4, 5])],
)
def test_random_mdp_changes_when_told(change, changes):
    mdp = random_mdp(horizon=6, change=change)
    tables = [mdp.at(step).transition for step in range(6)]
    assert [t for t in range(1, 6) if (tables[t] != tables[t - 1]).any()] == changes


def test_random_mdp_drifts_in_a_straight_line():
    early, middle, late = random_mdp(horizon=3, change="drift").stretches
    assert abs(early.transition - late.transition).max() > 0.1
    np.testing.assert_allclose(middle.transition, (early.transition + late.transition) / 2)
    np.testing.assert_allclose(middle.mean_reward, (early.mean_reward + late.mean_reward) / 2)


def test_random_mdp_start_and_ending():
    mdp = random_mdp(random_start=False, end_prob=0.25, reward_offset=1, reward_scale=0)
    assert mdp.start[0] == 1
    assert mdp.value(oe.TabularPolicy.uniform(10, 3)) == pytest.approx((1 - 0.75**20) / 0.25)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("TimeVarying", {"horizon": 1}, "horizon must be a whole number of at least 2, not 1"),
        ("Graph", {"slip": True}, "slip must be a finite number from 0 to 1, not True"),
        ("Graph", {"sparse": "no"}, "sparse must be true or false, not 'no'"),
        ("Gridworld", {"layout": "S?G"}, r"the layout has '\?'"),
        ("Gridworld", {"layout": "S./G"}, r"rows differ in length: \[1, 2\]"),
        ("Gridworld", {"layout": ""}, "no start"),
        ("RandomMDP", {"change": "often"}, "change must be 'never'.* not 'often'"),
        ("RandomMDP", {"change": [20]}, "a step in change is 20, above the limit of 19"),
        ("RandomMDP", {"n_states": 10**9}, "above the limit of 50,000,000"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(oe.InputError, match=message):
        make(name, **options)
