"""Small models and logs that several tests share."""

from functools import cache

import gymnasium as gym
import numpy as np

import offline_eval as oe
from offline_eval.data.episodes import concatenate
from offline_eval.tabular.dynamics import Dynamics


@cache
def toy(env_id, horizon=None, **options):
    return oe.TabularMDP.from_env(gym.make(env_id, **options), horizon)


def epsilon_greedy(mdp, epsilon):
    return oe.TabularPolicy.epsilon_greedy(mdp.optimal_q()[0], epsilon)


def random_policy(mdp, seed, per_step=False):
    shape = (mdp.horizon,) * per_step + (mdp.n_states,)
    draw = np.random.default_rng(seed).dirichlet(np.ones(mdp.n_actions), shape)
    return oe.TabularPolicy(0.7 * draw + 0.3 / mdp.n_actions)


def columns(data):
    """The arguments of `from_arrays` that rebuild a log, less its declared reward range."""
    block = concatenate(list(data.blocks()))
    names = ("states", "actions", "rewards", "lengths", "terminated", "final_states")
    found = {name: getattr(block, name) for name in (*names, "action_probs")}
    return found | {"n_states": data.n_states, "n_actions": data.n_actions, "horizon": data.horizon}


def rebuilt(data, **changes):
    return oe.Dataset.from_arrays(**(columns(data) | changes))


def cut_at_random(data, hazard, seed, keep_final_states=True):
    """The log, had each episode been lost with this probability after each step."""
    block = concatenate(list(data.blocks()))
    limits = np.random.default_rng(seed).geometric(hazard, block.n_episodes)
    cut = limits < block.lengths
    kept = block.steps() < np.repeat(limits, block.lengths)
    final_states = block.final_states.astype(int)
    final_states[cut] = block.states[block.offsets[:-1][cut] + limits[cut]]
    return rebuilt(
        data,
        **{name: columns(data)[name][kept] for name in ("states", "actions", "rewards")},
        action_probs=block.action_probs[kept],
        lengths=np.minimum(limits, block.lengths),
        terminated=block.terminated & ~cut,
        final_states=final_states if keep_final_states else None,
    )


def sticky_log(mdp, stickiness, behavior, target, episodes, seed):
    """A log in which the previous action is sometimes repeated unseen, and the target's value."""
    step, n_actions = mdp.at(0), mdp.n_actions
    rows = []
    for previous in range(n_actions):
        for action in range(n_actions):
            for effective, chance in ((action, 1 - stickiness), (previous, stickiness)):
                own = step.cell % n_actions == effective
                state = step.cell[own] // n_actions * n_actions + previous
                following = step.next_state[own] * n_actions + action
                outcome = chance * step.prob[own], following, step.reward[own], step.terminal[own]
                rows.append([state, np.full(len(state), action), *outcome])
    names = ("state", "action", "prob", "next_state", "reward", "terminal")
    outcomes = dict(zip(names, np.hstack(rows), strict=True))
    hidden = oe.TabularMDP.from_dynamics(
        np.repeat(mdp.start, n_actions) / n_actions,
        Dynamics.from_outcomes(mdp.n_states * n_actions, n_actions, **outcomes),
        mdp.horizon,
    )
    data = oe.collect(hidden, np.repeat(behavior.probs, n_actions, 0), episodes, seed=seed)
    seen = {name: columns(data)[name] // n_actions for name in ("states", "final_states")}
    value = hidden.value(np.repeat(target.probs, n_actions, 0))
    return rebuilt(data, **seen, n_states=mdp.n_states), value


def covers(estimate, value):
    return estimate.interval[0] <= value <= estimate.interval[1]


def half_width(estimate):
    return (estimate.interval[1] - estimate.interval[0]) / 2


def least_coverage(runs, level=0.95):
    """A coverage that an honest interval falls below with probability about 0.001."""
    return level - 3.1 * np.sqrt(level * (1 - level) / runs)
