"""Check the Minari reader and writer against Minari itself, and time both readers.

    pip install "minari[hdf5,create]" pillow
    python benchmarks/minari_round_trip.py [--episodes 1000] [--keep FOLDER]

Minari records each environment. The dataset is imported, exported again and loaded by Minari,
and every array of every episode must be what Minari first wrote.
"""

import argparse
import os
import tempfile
import time
import warnings
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

import offline_eval as oe


def record(env_id, name, episodes):
    env = minari.DataCollector(gym.make(env_id))
    env.action_space.seed(0)
    for seed in range(episodes):
        env.reset(seed=seed)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    with warnings.catch_warnings(action="ignore"):  # It asks for an author and a description.
        env.create_dataset(name)
    env.close()


def timed(work):
    times = []
    for _ in range(3):
        start = time.process_time()
        result = work()
        times.append(time.process_time() - start)
    return result, min(times)


def round_trip(env_id, root, episodes):
    name = env_id.split("-")[0].lower()
    record(env_id, f"{name}-v0", episodes)
    theirs, their_time = timed(lambda: list(minari.load_dataset(f"{name}-v0")))
    data, our_time = timed(lambda: oe.import_dataset(root / f"{name}-v0"))
    oe.export_dataset(data, root / f"{name}-v1")
    again = minari.load_dataset(f"{name}-v1")
    assert again.recover_environment().observation_space == again.observation_space
    for before, after in zip(theirs, again, strict=True):
        for field in ("observations", "actions"):
            assert data_equivalence(getattr(before, field), getattr(after, field), exact=True)
        assert np.array_equal(before.rewards, after.rewards)
        assert np.array_equal(before.terminations, after.terminations)
        # A step that both terminates and meets the time limit is kept as a termination.
        assert np.array_equal(before.truncations & ~before.terminations, after.truncations)
    print(
        f"{env_id}: {data.n_episodes:,} episodes and {data.n_steps:,} steps are unchanged. "
        f"Minari loads them in {their_time:.2f} s, import_dataset in {our_time:.2f} s "
        f"({their_time / our_time:.1f} times as fast)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the datasets")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.keep or Path(scratch)
        os.environ["MINARI_DATASETS_PATH"] = str(root)
        for env_id in ("FrozenLake-v1", "Blackjack-v1"):
            round_trip(env_id, root, arguments.episodes)


if __name__ == "__main__":
    main()
