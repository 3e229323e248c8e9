"""A plain record of what an environment did, against which logs are checked."""

import gymnasium as gym
import numpy as np

import offline_eval as oe


def lake(**options):
    return gym.make("FrozenLake-v1", **options)


def play(env, episodes, seed=0, index=int):
    """Act at random, and return each episode as (states, actions, rewards, terminated)."""
    rng = np.random.default_rng(seed)
    played = []
    for number in range(episodes):
        observation, _ = env.reset(seed=None if number else seed)
        states, actions, rewards = [index(observation)], [], []
        terminated = truncated = False
        while not (terminated or truncated):
            actions.append(int(rng.integers(env.action_space.n)))
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            states.append(index(observation))
            rewards.append(float(reward))
        played.append((states, actions, rewards, bool(terminated)))
    return played


def contents(log):
    """The episodes of a dataset or a file, in the form that `play` returns."""
    data = log if isinstance(log, oe.Dataset) else oe.load_dataset(log)
    return [(e.states.tolist(), e.actions.tolist(), e.rewards.tolist(), e.terminated) for e in data]


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def leave_journal(path, episodes, seed=0, **options):
    """Leave at `path` what a logger leaves when it is killed, and return its episodes."""
    journal = path.with_name(path.name + ".journal")
    with oe.EpisodeLogger(lake(), path, **options) as env:
        played = play(env, episodes, seed)
        before = {each: each.read_bytes() for each in (path, journal) if each.exists()}
    path.unlink()
    for each, content in before.items():
        each.write_bytes(content)
    return played


class Counter(gym.Env):
    """Adds each action to an array, and hands out that same array every time."""

    observation_space = gym.spaces.Dict(
        {"sums": gym.spaces.MultiDiscrete([3, 2], start=[1, 0]), "odd": gym.spaces.Discrete(2)}
    )
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.sums = np.array([1, 0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sums[:], self.time = (1, 0), 0
        return {"sums": self.sums, "odd": 0}, {}

    def step(self, action):
        self.time += 1
        self.sums[:] = 1 + (self.sums[0] - 1 + action) % 3, action
        observation = {"sums": self.sums, "odd": self.time % 2}
        return observation, self.np_random.normal(), False, self.time == 5, {}

    @staticmethod
    def index(observation):
        return int(observation["odd"] * 6 + (observation["sums"] @ (2, 1)) - 2)
