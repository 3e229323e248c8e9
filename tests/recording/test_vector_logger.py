import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from logging_kit import Counter, contents, names_in

import offline_eval as oe

LANES = 3


def lakes(mode=AutoresetMode.NEXT_STEP, how="sync", **options):
    kwargs = {"autoreset_mode": mode}
    return gym.make_vec("FrozenLake-v1", LANES, how, vector_kwargs=kwargs, **options)


def drive(envs, mode, steps):
    """Act at random, and return the actions that each sub-environment really took."""
    rng = np.random.default_rng(0)
    taken = [[] for _ in range(LANES)]
    envs.reset(seed=5)
    idle = np.zeros(LANES, dtype=bool)
    for _ in range(steps):
        actions = rng.integers(envs.single_action_space.n, size=LANES)
        for lane in np.flatnonzero(~idle):
            taken[lane].append(int(actions[lane]))
        _, _, terminated, truncated, _ = envs.step(actions)
        if mode is AutoresetMode.NEXT_STEP:
            idle = terminated | truncated
        elif mode is AutoresetMode.DISABLED and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})
    return taken


def replay(env, seed, actions, index):
    episodes = []
    states, taken, rewards = [index(env.reset(seed=seed)[0])], [], []
    for action in actions:
        observation, reward, terminated, truncated, _ = env.step(action)
        states.append(index(observation))
        taken.append(action)
        rewards.append(float(reward))
        if terminated or truncated:
            episodes.append((states, taken, rewards, bool(terminated)))
            states, taken, rewards = [index(env.reset()[0])], [], []
    return episodes + [(states, taken, rewards, False)] * bool(taken)


@pytest.mark.parametrize("how", ["sync", "async"])
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("name", "index"),
    [("FrozenLake-v1", int), ("Blackjack-v1", lambda o: (o[0] * 11 + o[1]) * 2 + o[2])],
)
def test_the_log_equals_that_of_single_environments(tmp_path, name, index, mode, how):
    kwargs = {"autoreset_mode": mode}
    inner = gym.make_vec(name, LANES, how, vector_kwargs=kwargs, max_episode_steps=5)
    with oe.VectorEpisodeLogger(inner, tmp_path / "log.h5") as envs:
        taken = drive(envs, mode, 100)
    expected = [
        episode
        for lane, actions in enumerate(taken)
        for episode in replay(gym.make(name, max_episode_steps=5), 5 + lane, actions, index)
    ]
    assert sorted(contents(tmp_path / "log.h5")) == sorted(expected)
    assert oe.load_dataset(tmp_path / "log.h5").horizon == 5
    assert names_in(tmp_path) == ["log.h5"]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_reused_observations_are_never_logged_as_something_else(tmp_path, mode):
    inner = SyncVectorEnv([Counter] * LANES, copy=False, autoreset_mode=mode)
    with oe.VectorEpisodeLogger(inner, tmp_path / "log.h5") as envs:
        taken = drive(envs, mode, 30)
    expected = [e for i in range(LANES) for e in replay(Counter(), 5 + i, taken[i], Counter.index)]
    if mode is AutoresetMode.SAME_STEP:  # Gymnasium itself has lost the final observation.
        expected = [([*states[:-1], -1], *rest) for states, *rest in expected]
    assert sorted(contents(tmp_path / "log.h5")) == sorted(expected)


def test_info_as_a_list(tmp_path):
    mode = AutoresetMode.SAME_STEP
    for name, wrap in [("dict.h5", lambda e: e), ("list.h5", gym.wrappers.vector.DictInfoToList)]:
        with oe.VectorEpisodeLogger(wrap(lakes(mode)), tmp_path / name) as envs:
            drive(envs, mode, 40)
    assert contents(tmp_path / "list.h5") == contents(tmp_path / "dict.h5")


def test_a_native_vector_environment_gives_the_exact_value(tmp_path):
    inner = gym.make_vec("OfflineEval/RiverSwim-v0", 200)
    assert not isinstance(inner, SyncVectorEnv)
    mdp = oe.TabularMDP.from_env("OfflineEval/RiverSwim-v0")
    uniform = oe.TabularPolicy.uniform(mdp.n_states, mdp.n_actions)
    rng = np.random.default_rng(0)
    with oe.VectorEpisodeLogger(inner, tmp_path / "log.h5", uniform) as envs:
        envs.reset(seed=0)
        for _ in range(5 * (mdp.horizon + 1)):
            envs.step(rng.integers(mdp.n_actions, size=200))
    data = oe.load_dataset(tmp_path / "log.h5")
    assert (data.n_episodes, data.n_steps, data.horizon) == (1000, 1000 * mdp.horizon, mdp.horizon)
    error = np.mean([episode.rewards.sum() for episode in data]) - mdp.value(uniform)
    assert abs(error) < 4 * np.sqrt(mdp.monte_carlo_variance(uniform) / 1000)


def test_probabilities_are_not_asked_of_a_step_that_only_resets(tmp_path):
    inner = lakes(is_slippery=False, max_episode_steps=1)
    with oe.VectorEpisodeLogger(inner, tmp_path / "log.h5") as envs:
        envs.reset()
        with pytest.raises(oe.InputError, match="has probability 0"):
            envs.step([0, 1, 2], [1, 0, 1])
        with pytest.raises(oe.InputError, match="there are 3 and 12"):
            envs.step([0, 1, 2], np.full((3, 4), 0.25))
        envs.step([0, 1, 2], [1, 1 / 3, 0.5])
        envs.step([0, 1, 2], [0, 0, 0])
    logged = [episode.action_probs.tolist() for episode in oe.load_dataset(tmp_path / "log.h5")]
    assert logged == [[1], [1 / 3], [0.5]]


def test_a_function_is_asked_about_each_observation(tmp_path):
    table = np.random.default_rng(0).dirichlet(np.ones(4), 16)
    with oe.VectorEpisodeLogger(lakes(), tmp_path / "log.h5", table.__getitem__) as envs:
        drive(envs, AutoresetMode.NEXT_STEP, 40)
    (block,) = oe.load_dataset(tmp_path / "log.h5").blocks()
    assert block.action_probs.tolist() == table[block.states, block.actions].tolist()


def test_a_masked_reset_cuts_only_its_own_episodes(tmp_path):
    with oe.VectorEpisodeLogger(lakes(is_slippery=False), tmp_path / "log.h5") as envs:
        envs.reset()
        envs.step([2, 2, 1])
        envs.reset(options={"reset_mask": np.array([False, True, False])})
        envs.step([2, 1, 1])
    visited = [states for states, *_ in contents(tmp_path / "log.h5")]
    assert visited == [[0, 1], [0, 1, 2], [0, 4], [0, 4, 8]]
