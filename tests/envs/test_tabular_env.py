import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import offline_eval as oe
from offline_eval.envs import MODULES
from offline_eval.envs.model_win import model_win
from offline_eval.envs.tabular_env import TabularEnv
from offline_eval.envs.vector import TabularVectorEnv

IDS = [f"OfflineEval/{name}-v0" for name in MODULES]


def assert_mean(samples, expected):
    assert abs(np.mean(samples) - expected) < 4 * np.std(samples) / math.sqrt(len(samples)) + 1e-9


@pytest.mark.parametrize("env_id", IDS)
def test_passes_gymnasiums_checks(env_id):
    env = gym.make(env_id, render_mode="ansi")
    check_env(env.unwrapped)
    assert gym.envs.registration.EnvSpec.from_json(env.spec.to_json()).id == env_id


@pytest.mark.parametrize("env_id", IDS)
def test_stepping_earns_the_exact_value(env_id):
    env, rng = gym.make(env_id), np.random.default_rng(0)
    policy = env.unwrapped.target_policy
    returns = np.zeros(300)
    env.reset(seed=1)
    for episode in range(len(returns)):
        state, _ = env.reset()
        terminated = truncated = False
        while not (terminated or truncated):
            state, reward, terminated, truncated, _ = env.step(policy.sample(state, rng))
            returns[episode] += reward
    assert_mean(returns, env.unwrapped.value(policy))


@pytest.mark.parametrize("env_id", IDS)
def test_the_vector_twin_earns_the_exact_value_after_restarting(env_id):
    envs, rng = gym.make_vec(env_id, 2000), np.random.default_rng(0)
    assert isinstance(envs, TabularVectorEnv)
    single = gym.make(env_id).unwrapped
    thresholds = single.target_policy.probs.cumsum(axis=1)[:, :-1]
    states, _ = envs.reset(seed=1)
    finished, second_returns = np.zeros(2000), np.zeros(2000)
    while finished.min() < 2:
        actions = (rng.random((2000, 1)) >= thresholds[states]).sum(axis=1)
        states, rewards, terminated, truncated, _ = envs.step(actions)
        second_returns += rewards * (finished == 1)
        finished += terminated | truncated
    assert envs.observation_space.contains(states)
    assert_mean(second_returns, single.value(single.target_policy))


@pytest.mark.parametrize("limit", [{}, {"max_episode_steps": 2}])
def test_the_vector_twin_steps_as_gymnasiums_own_vector_env(limit):
    options = {"horizon": 3, "render_mode": "ansi", **limit}
    ours = gym.make_vec("OfflineEval/Graph-v0", 2, **options)
    theirs = gym.make_vec("OfflineEval/Graph-v0", 2, "sync", **options)
    np.testing.assert_equal(ours.reset(seed=0), theirs.reset(seed=0))
    for step, actions in enumerate(np.random.default_rng(0).integers(2, size=(20, 2))):
        np.testing.assert_equal(ours.step(actions), theirs.step(actions))
        assert ours.render() == theirs.render()
        if step == 8:
            resets = [
                e.reset(options={"reset_mask": np.array([True, False])}) for e in (ours, theirs)
            ]
            np.testing.assert_equal(*resets)


def test_truncates_at_the_horizon_and_then_needs_a_reset():
    env = TabularEnv(model_win(horizon=3))
    env.reset(seed=0)
    assert [env.step(0)[2:4] for _ in range(3)] == [(False, False), (False, False), (False, True)]
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)


def test_a_subclass_with_its_own_step_has_no_model():
    class Doubled(TabularEnv):
        def step(self, action):
            state, reward, *rest = super().step(action)
            return state, 2 * reward, *rest

    env = Doubled(model_win())
    with pytest.raises(oe.InputError, match="Doubled"):
        oe.TabularMDP.from_env(env)
    assert abs(next(iter(oe.collect(env, env.behavior_policy, 1))).rewards[0]) == 2


def test_bad_input_is_named():
    env, envs = TabularEnv(model_win()), TabularVectorEnv(model_win(), 2)
    with pytest.raises(gym.error.ResetNeeded):
        envs.step([0, 0])
    env.reset()
    envs.reset()
    with pytest.raises(oe.InputError, match=r"2 is not in the space Discrete\(2\)"):
        env.step(2)
    with pytest.raises(oe.InputError, match="-1 is not in the space"):
        envs.step([0, -1])
    with pytest.raises(oe.InputError, match=r"needs shape \(2,\), not \(1,\)"):
        envs.step([0])
    with pytest.raises(oe.InputError, match=r"observations needs shape \(3,\)"):
        TabularEnv(model_win(), observations=[0, 1])
