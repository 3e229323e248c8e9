"""ModelWin (Thomas and Brunskill, 2016), where a counted model is right and weights are noisy."""

from offline_eval.tabular.dynamics import Dynamics
from offline_eval.tabular.mdp import TabularMDP
from offline_eval.tabular.policy import TabularPolicy

from .tabular_env import TabularEnv
from .vector import vectorised


def model_win(horizon: int = 20) -> TabularMDP:
    """From state 0, action 0 reaches state 1 (+1) with probability 0.4, and else state 2 (−1).

    Action 1 has the reverse odds. Both states lead back to state 0, with reward 0.
    """
    dynamics = Dynamics.from_outcomes(
        3,
        2,
        state=[0, 0, 0, 0, 1, 1, 2, 2],
        action=[0, 0, 1, 1, 0, 1, 0, 1],
        prob=[0.4, 0.6, 0.6, 0.4, 1, 1, 1, 1],
        next_state=[1, 2, 1, 2, 0, 0, 0, 0],
        reward=[1, -1, 1, -1, 0, 0, 0, 0],
    )
    return TabularMDP.from_dynamics([1, 0, 0], dynamics, horizon)


class ModelWinEnv(TabularEnv):
    """A repeated bet that a counted model learns quickly."""

    def __init__(self, horizon: int = 20, render_mode: str | None = None) -> None:
        super().__init__(model_win(horizon), render_mode=render_mode)
        self.behavior_policy = TabularPolicy([[0.73, 0.27], [0.5, 0.5], [0.5, 0.5]])
        self.target_policy = TabularPolicy([[0.27, 0.73], [0.5, 0.5], [0.5, 0.5]])


make_vec = vectorised(ModelWinEnv)
