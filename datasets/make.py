"""Remake the example logs and policies: python datasets/make.py [FOLDER]."""

import argparse
from pathlib import Path

import gymnasium as gym

import offline_eval as oe


def epsilon_greedy(env, **epsilons):
    """Stationary policies, ε-greedy on the optimal Q-values of step 0."""
    q = oe.TabularMDP.from_env(env).optimal_q()[0].round(10)  # Ties must not hang on rounding.
    return {name: oe.TabularPolicy.epsilon_greedy(q, epsilon) for name, epsilon in epsilons.items()}


def examples():
    """Yield a name, an environment, a number of episodes, and policies of which the first logs."""
    lake = gym.make("FrozenLake-v1")
    yield "frozenlake", lake, 3000, epsilon_greedy(lake, explorer=0.4, careful=0.1, greedy=0)
    taxi = gym.make("Taxi-v4", is_rainy=True, max_episode_steps=50)
    yield "taxi", taxi, 3000, epsilon_greedy(taxi, explorer=0.5, careful=0.1, greedy=0)
    varying = gym.make("OfflineEval/TimeVarying-v0").unwrapped
    usual = {"behavior": varying.behavior_policy, "target": varying.target_policy}
    best = oe.TabularPolicy.greedy(varying.mdp.optimal_q().round(10))
    yield "timevarying", varying, 1024, usual | {"optimal": best}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent)
    parser.add_argument("--overwrite", action="store_true", help="replace existing files")
    folder, overwrite = vars(parser.parse_args()).values()
    for name, env, episodes, policies in examples():
        logger = next(iter(policies))
        log, notes = folder / f"{name}.h5", f"Simulated episodes of {name}-{logger}.npy."
        print(oe.collect(env, policies[logger], episodes, log, 0, overwrite=overwrite, notes=notes))
        mdp = oe.TabularMDP.from_env(env)
        for role, policy in policies.items():
            oe.save_policy(policy, folder / f"{name}-{role}.npy", overwrite=overwrite)
            print(f"  {name}-{role}.npy has the exact value {mdp.value(policy):.4f}")


if __name__ == "__main__":
    main()
