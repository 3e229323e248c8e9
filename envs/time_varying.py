"""Two states whose dynamics change at every step, modelled on Yin and Wang's (2020) experiment."""

import numpy as np

from offline_eval.errors import MAX_HORIZON, check_count
from offline_eval.tabular.dynamics import Dynamics
from offline_eval.tabular.mdp import TabularMDP

from .tabular_env import TabularEnv
from .vector import vectorised


def time_varying(horizon: int = 100, seed: int = 0) -> TabularMDP:
    """Start in state 1. State 0 absorbs, and pays 1 a step during the second half.

    In state 1 one action leads to state 0 with probability 2/H, and the other stays. Which one is
    a seeded coin flip at each step.
    """
    horizon = check_count("horizon", horizon, least=2, most=MAX_HORIZON)

    def dynamics(mover: int, pay: bool) -> Dynamics:
        return Dynamics.from_outcomes(
            2,
            2,
            state=[0, 0, 1, 1, 1],
            action=[0, 1, 1 - mover, mover, mover],
            prob=[1, 1, 1, 1 - 2 / horizon, 2 / horizon],
            next_state=[0, 0, 1, 1, 0],
            reward=[pay, pay, 0, 0, 0],
        )

    kinds = {(mover, pay): dynamics(mover, pay) for mover in (0, 1) for pay in (False, True)}
    movers = np.random.default_rng(check_count("seed", seed, least=0)).integers(2, size=horizon)
    steps = [kinds[mover, step >= horizon // 2] for step, mover in enumerate(movers.tolist())]
    return TabularMDP.from_dynamics([0, 1], steps, horizon)


class TimeVaryingEnv(TabularEnv):
    """Two states whose dynamics change at every step."""

    def __init__(self, horizon: int = 100, seed: int = 0, render_mode: str | None = None) -> None:
        super().__init__(time_varying(horizon, seed), render_mode=render_mode)
        self.behavior_policy = self.everywhere(0.5, 0.5)
        self.target_policy = self.everywhere(0.25, 0.75)


make_vec = vectorised(TimeVaryingEnv)
