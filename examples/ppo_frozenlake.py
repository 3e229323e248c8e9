"""Train a Stable-Baselines3 PPO agent through the logger, and evaluate it from that log alone.

    pip install stable-baselines3
    python examples/ppo_frozenlake.py

The training log mixes every policy that PPO went through, and has no action probabilities. The
default estimator needs none. FrozenLake's model is known, so the estimate can be checked.
"""

import tempfile
from pathlib import Path

import gymnasium as gym
from stable_baselines3 import PPO

import offline_eval as oe


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "training.h5")
        with oe.EpisodeLogger(gym.make("FrozenLake-v1"), path) as env:
            model = PPO("MlpPolicy", env, seed=0, device="cpu").learn(50_000)
        data = oe.load_dataset(path)
        policy = oe.load_policy(model)
        result = oe.evaluate(data, policy)

    exact = oe.TabularMDP.from_env("FrozenLake-v1").value(policy)
    low, high = result.interval
    print(f"training log: {data.n_episodes:,} episodes, {data.n_steps:,} steps")
    print(f"estimate:     {result.value:.4f}, 95% interval {low:.4f} to {high:.4f}")
    print(
        f"exact value:  {exact:.4f}, {'inside' if low <= exact <= high else 'outside'} the interval"
    )


if __name__ == "__main__":
    main()
