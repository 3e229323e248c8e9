"""The agent loop that every logger is timed with."""

import random


def play(env, steps):
    """Take this many random actions, then close the environment."""
    actions = random.Random(0).choices(range(env.action_space.n), k=steps)
    env.reset(seed=0)
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
    env.close()
