"""ModelFail (Thomas and Brunskill, 2016), which is not Markov in what it shows."""

from offline_eval.tabular.dynamics import Dynamics
from offline_eval.tabular.mdp import TabularMDP

from .tabular_env import TabularEnv
from .vector import vectorised


def model_fail() -> TabularMDP:
    """The hidden model: action 0 leads to state 1 and action 1 to state 2, which pay +1 and −1."""
    dynamics = Dynamics.from_outcomes(
        3,
        2,
        state=[[0], [1], [2]],
        action=[0, 1],
        prob=1,
        next_state=[[1, 2], [0, 0], [0, 0]],
        reward=[[0], [1], [-1]],
        terminal=[[False], [True], [True]],
    )
    return TabularMDP.from_dynamics([1, 0, 0], dynamics, 2)


class ModelFailEnv(TabularEnv):
    """One observation that hides which reward is due."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(model_fail(), observations=[0, 0, 0], render_mode=render_mode)
        self.behavior_policy = self.everywhere(0.88, 0.12)
        self.target_policy = self.everywhere(0.12, 0.88)


make_vec = vectorised(ModelFailEnv)
