"""Models and plain reference code for the tests of planning and risk."""

from collections import defaultdict

import gymnasium as gym
import numpy as np

import offline_eval as oe
from offline_eval.tabular.dynamics import Dynamics


def scenario(env_id, horizon, *epsilons, **options):
    """A model, and policies that are ε-greedy on its optimal Q-values at step 0."""
    mdp = oe.TabularMDP.from_env(gym.make(env_id, **options), horizon)
    return mdp, *(oe.TabularPolicy.epsilon_greedy(mdp.optimal_q()[0], e) for e in epsilons)


def bandit(*arms, horizon=1):
    """One state. Each arm is a list of equally likely rewards."""
    rows = [(a, 1 / len(arm), reward) for a, arm in enumerate(arms) for reward in arm]
    action, prob, reward = np.array(rows).T
    dynamics = Dynamics.from_outcomes(
        1, len(arms), state=0, action=action, prob=prob, next_state=0, reward=reward
    )
    return oe.TabularMDP.from_dynamics([1.0], dynamics, horizon)


def enumerate_returns(mdp, policy, gamma=1.0):
    """The ascending returns and their probabilities, by walking every path."""
    running = {(state, 0.0): p for state, p in enumerate(mdp.start) if p}
    for step in range(mdp.horizon):
        now, following = mdp.at(step), defaultdict(float)
        for (state, earned), mass in running.items():
            if state is None:
                following[None, earned] += mass
                continue
            for m in np.flatnonzero(now.cell // mdp.n_actions == state):
                chance = policy.at(step)[state, now.cell[m] % mdp.n_actions] * now.prob[m]
                onward = None if now.terminal[m] else now.next_state[m]
                following[onward, earned + gamma**step * now.reward[m]] += mass * chance
        running = following
    totals = defaultdict(float)
    for (_, earned), mass in running.items():
        totals[round(earned, 9)] += mass
    return np.array(sorted(item for item in totals.items() if item[1] > 0)).T


def rebuilt(data, **changes):
    """A log as a table would give it: without its policy, and with some columns changed."""
    block = data.parts[0].read()
    names = ("states", "actions", "rewards", "lengths", "terminated", "final_states")
    columns = {name: getattr(block, name) for name in names}
    sizes = {"n_states": data.n_states, "n_actions": data.n_actions, "horizon": data.horizon}
    return oe.Dataset.from_arrays(**columns | sizes | changes)
