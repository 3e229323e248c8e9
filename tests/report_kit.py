"""Logs and policies for the tests of printed results, plots and pages."""

from dataclasses import replace
from pathlib import Path

import numpy as np

import offline_eval as oe
from offline_eval.tabular.spaces import Labels

DATASETS = Path(__file__).parents[1] / "datasets"
AWKWARD = r"_$\bad{$ <b>[red]x & y"
LEFT, RIGHT, THIRD = ([row] for row in np.eye(3).tolist())


def bandit(reward_range=None, actions=None):
    """One state and one step. Action 0 pays 1 in 150 of 200 episodes, action 1 in 50 of 200,
    and the logger never takes action 2.
    """
    order = np.random.default_rng(0).permutation(400)
    data = oe.Dataset.from_arrays(
        states=np.zeros(400, int),
        actions=np.tile([0, 1], 200)[order],
        rewards=np.tile([1, 1, 1, 0, 1, 0, 0, 0], 50)[order],
        action_probs=np.full(400, 0.5),
        lengths=np.ones(400, int),
        terminated=np.ones(400, bool),
        n_states=1,
        n_actions=3,
        horizon=1,
        reward_range=reward_range,
    )
    if actions is None:
        return data
    return oe.Dataset(replace(data.metadata, actions=Labels(actions)), data.parts)


def lake(*epsilons):
    """The FrozenLake example, and an ε-greedy policy for each ε."""
    greedy = np.load(DATASETS / "frozenlake-greedy.npy")
    policies = {f"epsilon {x:.2f}": (1 - x) * greedy + x / 4 for x in epsilons}
    return oe.load_dataset(DATASETS / "frozenlake.h5"), policies
