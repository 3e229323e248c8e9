"""How often each 95% interval, and the guaranteed bound, holds the true value.

    python -m benchmarks.coverage [--runs 400] [--part ample thin bound] [--estimators IS DR ...]

With ample data every interval must cover 92% to 98%, give or take the noise of the runs. On thin
logs it may be wider, but not narrower. The bound must hold as often as it states at every size.
"""

import argparse
import math
import sys
from dataclasses import replace
from typing import NamedTuple

import gymnasium as gym
import numpy as np

import offline_eval as oe
from offline_eval.arrays import ranges
from offline_eval.data.episodes import concatenate
from offline_eval.data.metadata import Source
from offline_eval.envs.random_mdp import random_mdp
from offline_eval.estimators.registry import ESTIMATORS
from offline_eval.recording.collect import Collector

MARKOV = ("TMIS", "SMIS", "SplitTMIS", "DoubleRL")


class Case(NamedTuple):
    name: str
    env: object
    behavior: object
    target: object
    episodes: int
    gamma: float = 1.0
    cut: float = 0.0  # the chance of being cut short after each step
    with_probs: bool = True
    markov: bool = True
    reward_range: tuple | None = None


def builtin(name, episodes, with_probs=True, **options):
    env = gym.make(f"OfflineEval/{name}-v0", **options)
    policies = env.unwrapped.behavior_policy, env.unwrapped.target_policy
    label = " ".join([name, *(f"H={h}" for key, h in options.items() if key == "horizon")])
    label += "" if with_probs else ", counted"
    return Case(label, env, *policies, episodes, with_probs=with_probs, markov=name != "ModelFail")


def random(name, episodes, gamma=1.0, cut=0.0, with_probs=True, **options):
    mdp = random_mdp(**{"n_states": 5, "n_actions": 2, "horizon": 6, "reward_std": 0.3} | options)
    behavior, target = np.random.default_rng(1).dirichlet([8, 8], (2, 5))
    return Case(name, mdp, behavior, target, episodes, gamma, cut, with_probs)


def lake(episodes, epsilon):
    mdp = oe.TabularMDP.from_env("FrozenLake-v1")
    policies = (oe.TabularPolicy.epsilon_greedy(mdp.optimal_q()[0], e) for e in (epsilon, 0.0))
    return Case(f"FrozenLake ε={epsilon}", mdp, *policies, episodes)


def ample_cases():
    return [
        random("stationary", 4000),
        random("time-varying", 4000, change="every_step"),
        random("ragged, γ=0.9", 4000, 0.9, end_prob=0.15, reward_offset=-2.0),
        random("cut short", 4000, cut=0.1, end_prob=0.1),
        random("counted", 4000, with_probs=False, end_prob=0.1),
        builtin("ModelFail", 20_000),
    ]


def thin_cases():
    return [
        random("stationary", 30),
        random("H=60", 300, horizon=60),
        builtin("ModelFail", 50),
        builtin("ModelFail", 50, with_probs=False),
        builtin("ModelFail", 300),
        builtin("ModelWin", 1000),
        builtin("Graph", 1000, horizon=4),
        builtin("TimeVarying", 1024, horizon=25),
        lake(300, 0.1),
        lake(300, 0.4),
    ]


def logs(case, collector, runs):
    for seed in range(runs):
        rng = np.random.default_rng(seed)
        metadata, episodes = (
            collector.metadata,
            concatenate([*collector.blocks(case.episodes, rng)]),
        )
        if case.cut:
            episodes = cut_short(episodes, rng.geometric(case.cut, case.episodes))
        if not case.with_probs:
            metadata = replace(metadata, sources=(Source(),))
        yield oe.Dataset.from_episodes(metadata, episodes)


def cut_short(episodes, limits):
    """Stop each episode at its own limit, and forget the state that it had reached."""
    lengths = np.minimum(episodes.lengths, limits)
    kept, whole = ranges(episodes.offsets[:-1], lengths), lengths == episodes.lengths
    return replace(
        episodes,
        **{name: getattr(episodes, name)[kept] for name in ("states", "actions", "rewards")},
        lengths=lengths,
        terminated=episodes.terminated & whole,
        final_states=np.where(whole, episodes.final_states, -1),
    )


def coverage(case, names, runs):
    """For each estimator that applies, the share of its intervals that hold the true value."""
    collector = Collector(case.env, case.behavior)
    names = [name for name in names if case.markov or name not in MARKOV]
    policies = {name: case.behavior if name == "MonteCarlo" else case.target for name in names}
    truth = {name: collector.model.value(policies[name], case.gamma) for name in names}
    hits = dict.fromkeys(names, 0)
    for data in logs(case, collector, runs):
        for name in names:
            low, high = ESTIMATORS[name]().evaluate(data, policies[name], case.gamma).interval
            hits[name] += low - 1e-9 <= truth[name] <= high + 1e-9
    return {name: count / runs for name, count in hits.items()}


def interval_table(title, cases, names, runs, most):
    """Print the coverages. Return how many lie outside 92% to `most` by more than noise."""
    print(f"\n{title:32}" + "".join(f"{name:>11}" for name in names))
    failures = 0
    for case in cases:
        shares = coverage(case, names, runs)
        cells = (f"{shares[name]:11.1%}" if name in shares else f"{'':11}" for name in names)
        print(f"{f'{case.name}, n={case.episodes}':32}" + "".join(cells), flush=True)
        low, high = 0.92 - noise(0.92, runs), most + noise(most, runs)
        failures += sum(not low <= share <= high for share in shares.values())
    return failures


def bound_table(runs):
    """Print how often the bound holds, and its median. Return how many cases fall short."""
    print(f"\n{'Guaranteed bound':32}{'level':>8}{'holds':>8}{'median':>9}{'truth':>9}")
    failures = 0
    for n in (1, 10, 100, 1000, 10_000):
        ragged = random("cut short", n, 0.9, 0.1, end_prob=0.1, reward_std=0.0)
        hidden = builtin("ModelFail", n)._replace(reward_range=(-1, 1))
        for case in (hidden, lake(n, 0.1), ragged):
            collector = Collector(case.env, case.behavior, reward_range=case.reward_range)
            truth, level = collector.model.value(case.target, case.gamma), 0.9
            bounds = [
                oe.lower_bound(data, case.target, case.gamma, confidence=level)
                for data in logs(case, collector, runs)
            ]
            holds, median = np.mean(np.less_equal(bounds, truth)), np.median(bounds)
            print(f"{f'{case.name}, n={n}':32}{level:8.0%}{holds:8.1%}{median:9.3f}{truth:9.3f}")
            failures += holds < level - noise(level, runs)
    return failures


def noise(share, runs):
    return 2 * math.sqrt(share * (1 - share) / runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = ["ample", "thin", "bound"]
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--part", nargs="+", choices=parts, default=parts)
    parser.add_argument("--estimators", nargs="+", choices=ESTIMATORS, default=list(ESTIMATORS))
    args = parser.parse_args()
    failures = 0
    if "ample" in args.part:
        failures += interval_table("Ample data", ample_cases(), args.estimators, args.runs, 0.98)
    if "thin" in args.part:
        failures += interval_table("Thin logs", thin_cases(), args.estimators, args.runs, 1.0)
    if "bound" in args.part:
        failures += bound_table(args.runs)
    if failures:
        sys.exit(f"{failures} coverages are out of range")


if __name__ == "__main__":
    main()
