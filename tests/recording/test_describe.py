import json
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from logging_kit import lake

import offline_eval as oe
from offline_eval.envs.tabular_env import TabularEnv
from offline_eval.recording.describe import describe_env


def task(env):
    with closing(env):
        found = describe_env(env)
    return found.env_id, found.env_spec, found.horizon, found.reward_range


@pytest.mark.parametrize("name", ["FrozenLake-v1", "OfflineEval/Gridworld-v0"])
def test_one_task_has_one_description(tmp_path, name):
    expected = task(gym.make(name))
    others = [
        gym.make(name, render_mode="ansi"),
        gym.wrappers.RecordEpisodeStatistics(oe.EpisodeLogger(gym.make(name), tmp_path / "a.h5")),
        gym.make_vec(name, 2),
        gym.make_vec(name, 2, "async"),
        gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec(name, 2, "sync")),
    ]
    assert [task(env) for env in others] == [expected] * len(others)


def test_options_count_by_value():
    assert task(lake(is_slippery=True)) == task(lake()) != task(lake(is_slippery=False))
    grid = [list("SF"), list("HG")]
    assert task(lake(desc=np.array(grid))) == task(lake(desc=grid))
    assert json.loads(task(lake(desc=grid))[1])["options"] == {"desc": grid}


def test_long_options_become_digests_that_tell_them_apart():
    def spec(weights):
        return task(gym.wrappers.ClipReward(lake(), weights, weights + 1))[1]

    assert spec(np.zeros(10_000)) == spec(np.zeros(10_000)) != spec(np.arange(10_000))
    assert len(spec(np.zeros(10_000))) < 400


def test_wrappers_that_alter_the_task_are_named_without_addresses():
    _, spec, horizon, rewards = task(gym.wrappers.TransformReward(lake(), lambda r: 10 * r))
    assert json.loads(spec)["wrappers"] == [
        {"name": "TransformReward", "options": {"func": "<lambda>"}}
    ]
    assert (horizon, rewards) == (100, None)
    rows = gym.wrappers.TransformObservation(lake(), lambda s: s // 4, gym.spaces.Discrete(4))
    assert task(rows)[3] == (0, 1)


def test_the_reward_range_comes_from_the_model_unless_declared():
    assert task(gym.make("Taxi-v4"))[2:] == (200, (-10, 20))
    assert task(gym.make("Blackjack-v1"))[2:] == (None, None)
    assert describe_env(lake(), reward_range=(-1, 2)).reward_range == (-1, 2)


def test_sub_environments_of_different_tasks_are_refused():
    mixed = gym.vector.SyncVectorEnv([lake, lambda: lake(is_slippery=False)])
    with pytest.raises(oe.InputError, match=r"sub-environments differ.*is_slippery"):
        describe_env(mixed)


def test_environments_built_on_a_model_are_told_apart_by_it():
    def direct(**options):
        return task(TabularEnv(oe.TabularMDP.from_env(lake(**options))))

    assert direct() == direct() != direct(is_slippery=False)
    assert task(gym.make("OfflineEval/ModelFail-v0"))[3] == (-1, 1)
