"""Seeded random MDPs of any size, stationary or changing with the step."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from offline_eval.arrays import Floats, Ints
from offline_eval.errors import InputError, check_count, check_horizon
from offline_eval.tabular.dynamics import Dynamics
from offline_eval.tabular.mdp import TabularMDP
from offline_eval.tabular.policy import TabularPolicy

from .checks import check_flag, check_number
from .tabular_env import TabularEnv
from .vector import vectorised

MAX_OUTCOMES = 50_000_000
Change = str | int | Sequence[int]


def random_mdp(
    n_states: int = 10,
    n_actions: int = 3,
    horizon: int = 20,
    *,
    branching: int = 3,
    change: Change = "never",
    random_start: bool = True,
    reward_std: float = 0.0,
    reward_offset: float = 0.0,
    reward_scale: float = 1.0,
    end_prob: float = 0.0,
    seed: int = 0,
) -> TabularMDP:
    """Each pair leads to `branching` distinct states, with Dirichlet(1) probabilities.

    It pays reward_offset + reward_scale · U(0, 1), drawn once, plus Gaussian noise, and ends the
    episode with probability `end_prob`. `change` is "never"; "every_step", for a new draw at each
    step; "drift", for a slide from one draw to another; or the steps at which to draw anew.
    """
    shape = check_count("n_states", n_states), check_count("n_actions", n_actions)
    width = min(check_count("branching", branching), n_states)
    first_steps = _first_steps(change, check_horizon(horizon))
    size = len(first_steps) * n_states * n_actions * width
    check_count("stretches × states × actions × branching", size, most=MAX_OUTCOMES)
    noise = check_number("reward_std", reward_std, 0)
    offset = check_number("reward_offset", reward_offset)
    scale = check_number("reward_scale", reward_scale)
    end_prob = check_number("end_prob", end_prob, 0, 1)
    ends = np.array([False, True] if end_prob else [False]).reshape(-1, 1, 1, 1)
    state, action, _ = np.ogrid[:n_states, :n_actions, :1]
    rng = np.random.default_rng(check_count("seed", seed, least=0))

    def successors() -> Ints:
        # Sorted draws plus 0, 1, 2, … are distinct; the turn makes every state equally likely.
        spread = np.sort(rng.integers(n_states - width + 1, size=(*shape, width)))
        return (spread + np.arange(width) + rng.integers(n_states, size=(*shape, 1))) % n_states

    def draw() -> tuple[Floats, Floats]:
        return rng.dirichlet(np.ones(width), shape), rng.random((*shape, 1))

    def dynamics(next_state: Ints, prob: Floats, pay: Floats) -> Dynamics:
        return Dynamics.from_outcomes(
            *shape,
            state=state,
            action=action,
            prob=prob * np.where(ends, end_prob, 1 - end_prob),
            next_state=next_state,
            reward=offset + scale * pay,
            terminal=ends,
            reward_std=noise,
        )

    start = rng.dirichlet(np.ones(n_states))
    if not check_flag("random_start", random_start):
        start = np.eye(1, n_states)[0]
    if isinstance(change, str) and change == "drift":
        next_state, paths = successors(), list(zip(draw(), draw(), strict=True))
        stretches = [
            dynamics(next_state, *((1 - share) * early + share * late for early, late in paths))
            for share in np.linspace(0, 1, horizon)
        ]
    else:
        stretches = [dynamics(successors(), *draw()) for _ in first_steps]
    return TabularMDP.from_dynamics(start, stretches, horizon, first_steps)


class RandomMDPEnv(TabularEnv):
    """A seeded random MDP of any size, stationary or changing."""

    __signature__ = inspect.signature(random_mdp)  # Its options are the builder's.

    def __init__(
        self, *sizes: int, seed: int = 0, render_mode: str | None = None, **options: Any
    ) -> None:
        mdp = random_mdp(*sizes, seed=seed, **options)
        super().__init__(mdp, render_mode=render_mode)
        rng = np.random.default_rng([seed, 1])
        behavior, target = rng.dirichlet(np.ones(mdp.n_actions), (2, mdp.n_states))
        self.behavior_policy = TabularPolicy((behavior + 1 / mdp.n_actions) / 2)
        self.target_policy = TabularPolicy(target)


def _first_steps(change: Change, horizon: int) -> Sequence[int]:
    if not isinstance(change, str):
        name, steps = "a step in change", np.ravel(change).tolist()
        return sorted({0, *(check_count(name, step, most=horizon - 1) for step in steps)})
    if change not in ("never", "drift", "every_step"):
        raise InputError(
            f"change must be 'never', 'drift', 'every_step' or a list of steps, not {change!r}"
        )
    return range(1 if change == "never" else horizon)


make_vec = vectorised(RandomMDPEnv)
