"""Kill loggers at random moments, and check that no finished episode is lost or repeated.

    python benchmarks/kills.py [--kills 200] [--seed 0]

A third of the kills are aimed at `close`, and every other logger appends to an earlier log. The
log is also read while the logger lives, and continued after its death.
"""

import argparse
import collections
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

import offline_eval as oe

EPISODES = 600
LOGGING, CLOSING, CLOSED = range(3)


def episodes(env, count):
    """Yield (states, actions, rewards, terminated) as each episode ends. Every run is the same."""
    rng = np.random.default_rng(0)
    for number in range(count):
        states, actions, rewards = [env.reset(seed=None if number else 0)[0]], [], []
        terminated = truncated = False
        while not (terminated or truncated):
            actions.append(int(rng.integers(4)))
            state, reward, terminated, truncated, _ = env.step(actions[-1])
            states.append(state)
            rewards.append(reward)
        yield states, actions, rewards, terminated


def log(path, count, progress):
    """Append episodes, and keep in `progress` how many have finished and the phase."""
    with oe.EpisodeLogger(gym.make("FrozenLake-v1"), path, append=True) as env:
        for _ in episodes(env, count):
            progress[0] += 1
        progress[1] = CLOSING
        began = time.perf_counter()
    progress[1] = CLOSED
    return time.perf_counter() - began


def stored(path):
    try:
        data = oe.load_dataset(path)
    except FileNotFoundError:
        return []
    return [(e.states.tolist(), e.actions.tolist(), e.rewards.tolist(), e.terminated) for e in data]


def trial(folder, number, rng, expected, close_seconds):
    """Kill one logger. Return the phase in which it died, and whether all was well."""
    path = folder / "log.h5"
    earlier = expected[: 5 * (number % 2)]
    log(path, len(earlier), [0, 0])
    progress = multiprocessing.RawArray("q", 2)
    child = multiprocessing.get_context("fork").Process(target=log, args=(path, EPISODES, progress))
    in_close = number % 3 == 0
    goal = EPISODES if in_close else rng.integers(EPISODES)
    child.start()
    while progress[0] < goal and child.is_alive():
        time.sleep(1e-4)
    live = oe.load_dataset(path) if progress[0] and number % 4 == 0 else None
    time.sleep(rng.uniform(0, close_seconds if in_close else 1e-3))
    child.kill()
    child.join()
    finished, phase = progress
    found = stored(path)
    # The kill may fall between the end of an episode and its being counted.
    well = found in (earlier + expected[:finished], earlier + expected[: finished + 1])
    log(path, 2, [0, 0])
    well &= stored(path) == found + expected[:2]
    well &= [each.name for each in folder.iterdir()] == ["log.h5"]
    if live is not None:
        well &= [e.actions.tolist() for e in live] == [e[1] for e in found[: len(live)]]
    return phase, well


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    expected = list(episodes(gym.make("FrozenLake-v1"), EPISODES))
    phases, failures, number = collections.Counter(), 0, 0
    with tempfile.TemporaryDirectory() as root:
        close_seconds = log(Path(root, "timing.h5"), EPISODES, [0, 0])
        while phases[LOGGING] + phases[CLOSING] < options.kills:
            with tempfile.TemporaryDirectory(dir=root) as folder:
                phase, well = trial(Path(folder), number, rng, expected, close_seconds)
            phases[phase] += 1
            failures += not well
            number += 1
    print(
        f"{options.kills} kills: {phases[LOGGING]} while logging, {phases[CLOSING]} during close; "
        f"{failures} lost, repeated or changed an episode, or left a stray file"
    )
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
