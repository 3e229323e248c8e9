"""Planning and risk, checked against an optimiser, simulation and rollouts.

    python benchmarks/planning.py [--runs 400] [--part optimum saving size risk speed]

Exits with status 1 if a figure misses its limit.
"""

import argparse
import math
import sys
import time

import gymnasium as gym
import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

import offline_eval as oe
from offline_eval.envs.random_mdp import random_mdp
from offline_eval.recording.collect import Collector


def scenario(env_id, horizon, *epsilons, **options):
    """A model, and policies that are ε-greedy on its optimal Q-values at step 0."""
    mdp = oe.TabularMDP.from_env(gym.make(env_id, **options), horizon)
    return mdp, *(oe.TabularPolicy.epsilon_greedy(mdp.optimal_q()[0], e) for e in epsilons)


def logs(mdp, behavior, episodes, runs):
    collector, rng = Collector(mdp, behavior), np.random.default_rng(7)
    for _ in range(runs):
        yield oe.Dataset(collector.metadata, list(collector.blocks(episodes, rng)))


def optimum(_):
    print("Designed bound over that of L-BFGS (at most 1.01)")
    for seed, epsilon, stationary in [(0, 0.2, False), (1, 0.0, False), (2, 0.2, True)]:
        mdp = random_mdp(n_states=4, n_actions=2, horizon=4, branching=2, seed=seed)
        target = oe.TabularPolicy.epsilon_greedy(mdp.optimal_q()[0], epsilon)

        def bound(logits, mdp=mdp, target=target, stationary=stationary):
            behavior = softmax(logits.reshape(4, 4, 2), axis=2)
            return math.log(mdp.cramer_rao_bound(target, behavior, stationary=stationary))

        least = math.exp(minimize(bound, np.zeros(32), method="L-BFGS-B").fun)
        excess = oe.design_behavior(mdp, target, stationary=stationary).bound / least
        print(f"  target ε = {epsilon}, {'pooled' if stationary else 'per-step'}: {excess:.4f}")
        yield excess <= 1.01


def saving(runs):
    print(f"Saving over logging with the target: predicted, and in {runs} runs of per-step TMIS")
    cases = [
        ("CliffWalkingSlippery", scenario("CliffWalkingSlippery-v1", 30, 0.1, 0.4), 20_000, 3.0),
        ("RiverSwim", scenario("OfflineEval/RiverSwim-v0", 20, 0.2, 0.4), 10_000, 1.0),
        ("Gridworld", scenario("OfflineEval/Gridworld-v0", 30, 0.1, 0.4), 10_000, 1.0),
    ]
    for name, (mdp, target, explorer), episodes, least in cases:

        def error(behavior, mdp=mdp, target=target, episodes=episodes):
            drawn = logs(mdp, behavior, episodes, runs)
            values = [oe.TMIS(pooling="none").evaluate(log, target).value for log in drawn]
            return np.mean((np.array(values) - mdp.value(target)) ** 2)

        baseline = error(target)
        for origin, source in [("model", mdp), ("pilot", oe.collect(mdp, explorer, 1000, seed=1))]:
            design = oe.design_behavior(source, target, episodes=episodes)
            found = baseline / error(design.policy)
            # The logarithm of a ratio of two mean squares has variance 4 / runs.
            noise = 2 / math.sqrt(runs)
            print(f"  {name}, {origin}: {design.saving:.2f}, {found:.2f} ± {found * noise:.2f}")
            yield design.saving >= least and abs(math.log(found / design.saving)) < 3 * noise


def size(runs):
    print("Median half-width of the planned log over the planned one (0.85 to 1.15)")
    cases = [
        ("FrozenLake", scenario("FrozenLake-v1", 100, 0.0, 0.4), 0.04),
        ("CliffWalkingSlippery", scenario("CliffWalkingSlippery-v1", 100, 0.05, 0.3), 3.0),
        ("Taxi, rainy", scenario("Taxi-v4", 200, 0.1, 0.5, is_rainy=True), 0.5),
        (
            "RandomMDP, drift",
            scenario("OfflineEval/RandomMDP-v0", 20, 0.1, 0.5, change="drift"),
            0.05,
        ),
    ]
    for name, (mdp, target, behavior), goal in cases:
        for origin, source in [("model", mdp), ("pilot", oe.collect(mdp, behavior, 2000, seed=1))]:
            episodes = oe.episodes_needed(source, target, behavior, half_width=goal)
            drawn = logs(mdp, behavior, episodes, max(runs // 10, 5))
            widths = np.array([np.ptp(oe.evaluate(log, target).interval) for log in drawn]) / 2
            ratio, within = np.median(widths) / goal, np.mean(abs(widths / goal - 1) <= 0.15)
            print(f"  {name}, {origin}: {episodes:,} episodes, {ratio:.2f} ({within:.0%} within)")
            yield abs(ratio - 1) <= 0.15


def returns_of(data, target=None):
    """Each episode's return, and its importance weight."""
    returns, weights = [], []
    for block in data.blocks(with_probs=target is not None):
        returns.append(np.add.reduceat(block.rewards.astype(float), block.offsets[:-1]))
        if target is not None:
            ratios = target.probs[block.states, block.actions] / block.action_probs
            weights.append(np.multiply.reduceat(ratios, block.offsets[:-1]))
    return np.concatenate(returns), np.concatenate(weights or [np.ones(len(data))])


def cdf_of(returns, weights, points):
    order = returns.argsort()
    return np.append(0, weights[order].cumsum())[returns[order].searchsorted(points, "right")]


def risk(runs):
    cases = [
        ("FrozenLake", scenario("FrozenLake-v1", 100, 0.0, 0.4), (300, 3000)),
        ("CliffWalkingSlippery", scenario("CliffWalkingSlippery-v1", 100, 0.05, 0.3), (100, 1000)),
    ]
    print("Largest CDF gap to a million rollouts (at most 0.0016, the 1% level), and mean's error")
    for name, (mdp, target, _), _ in cases:
        exact = oe.return_distribution(mdp, target)
        returns = np.concatenate([returns_of(log)[0] for log in logs(mdp, target, 100_000, 10)])
        rolled = cdf_of(returns, np.full(len(returns), 1e-6), exact.support)
        gap = abs(rolled - exact.cdf(exact.support)).max()
        off = abs(exact.support @ exact.probs - mdp.value(target))
        print(f"  {name}: {gap:.5f}, {off:.0e}")
        yield gap <= 0.00163 and off < 1e-8
    print("Mean largest CDF error from a log: ours, IS, self-normalised IS (at least 2 times ours)")
    for name, (mdp, target, behavior), sizes in cases:
        exact = oe.return_distribution(mdp, target)
        points, truth = exact.support, exact.cdf(exact.support)
        for episodes in sizes:
            errors = []
            for log in logs(mdp, behavior, episodes, max(runs // 10, 5)):
                returns, weights = returns_of(log, target)
                weighted = cdf_of(returns, weights, points)
                ours = oe.return_distribution(log, target).cdf(points)
                found = [ours, (weighted / episodes).clip(0, 1), weighted / (weights.sum() or 1)]
                errors.append(abs(np.array(found) - truth).max(axis=1))
            ours, *others = np.mean(errors, axis=0)
            print(f"  {name}, {episodes:,} episodes: {ours:.3f}, {others[0]:.3f}, {others[1]:.3f}")
            yield min(others) >= 2 * ours


def seconds(repeats, work, *arguments, **options):
    times = []
    for _ in range(repeats):
        started = time.process_time()
        work(*arguments, **options)
        times.append(time.process_time() - started)
    return np.median(times)


def speed(_):
    print("Time on Taxi (H = 200) in exact evaluations: design, episodes (at most 500 each)")
    for rainy in (False, True):
        mdp, target = scenario("Taxi-v4", 200, 0.1, is_rainy=rainy)
        one = seconds(21, mdp.value, target)
        design = seconds(3, oe.design_behavior, mdp, target) / one
        count = seconds(3, oe.episodes_needed, mdp, target, half_width=0.5) / one
        print(f"  {'rainy' if rainy else 'dry'}: {design:.0f}, {count:.0f} (of {one * 1e3:.1f} ms)")
        yield max(design, count) <= 500


def main():
    parts = {part.__name__: part for part in (optimum, saving, size, risk, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--part", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    missed = [name for name in arguments.part if not all(list(parts[name](arguments.runs)))]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
