"""A slippery walk on any text map."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from offline_eval.arrays import Floats
from offline_eval.errors import InputError
from offline_eval.tabular.dynamics import Dynamics
from offline_eval.tabular.mdp import TabularMDP
from offline_eval.tabular.policy import TabularPolicy

from .checks import check_number
from .tabular_env import TabularEnv
from .vector import vectorised

LAYOUT = ("S....", ".#.P.", ".#...", "...#.", "P...G")
_MOVES = np.array([(0, -1), (1, 0), (0, 1), (-1, 0)])  # left, down, right, up, as on FrozenLake
_FROZEN_LAKE = str.maketrans("FH", ".P")


def gridworld(
    layout: str | Sequence[str] = LAYOUT,
    slip: float = 0.2,
    horizon: int = 50,
    step_reward: float = -0.02,
    goal_reward: float = 1.0,
    pit_reward: float = -1.0,
) -> TabularMDP:
    """The map has starts S, goals G, pits P, walls # and floor `.`; a state is row·width + column.

    With probability `slip` a move veers to one side or the other. A move into a wall or off the
    map stays put. Entering a goal or a pit pays its reward and ends the episode.
    """
    grid, slip = _read_map(layout), check_number("slip", slip, 0, 1)
    cells = grid.ravel()
    state, action, veer = np.ogrid[: grid.size, :4, -1:2]
    move = _MOVES[(action + veer) % 4]
    row, column = np.divmod(state, grid.shape[1])
    aimed = np.ravel_multi_index((row + move[..., 0], column + move[..., 1]), grid.shape, "clip")
    landing = np.where(cells[aimed] == "#", state, aimed)
    pay = np.full(grid.size, check_number("step_reward", step_reward))
    pay[cells == "G"] = check_number("goal_reward", goal_reward)
    pay[cells == "P"] = check_number("pit_reward", pit_reward)
    dynamics = Dynamics.from_outcomes(
        grid.size,
        4,
        state=state,
        action=action,
        prob=np.where(veer, slip / 2, 1 - slip),
        next_state=landing,
        reward=pay[landing],
        terminal=np.isin(cells, ["G", "P"])[landing],
    )
    return TabularMDP.from_dynamics((cells == "S") / np.sum(cells == "S"), dynamics, horizon)


class GridworldEnv(TabularEnv):
    """A slippery walk on any text map of goals, pits and walls."""

    def __init__(
        self,
        layout: str | Sequence[str] = LAYOUT,
        slip: float = 0.2,
        horizon: int = 50,
        step_reward: float = -0.02,
        goal_reward: float = 1.0,
        pit_reward: float = -1.0,
        render_mode: str | None = None,
    ) -> None:
        mdp = gridworld(layout, slip, horizon, step_reward, goal_reward, pit_reward)
        super().__init__(mdp, render_mode=render_mode)
        self._grid = _read_map(layout)

    @cached_property
    def behavior_policy(self) -> TabularPolicy:
        return TabularPolicy.epsilon_greedy(self._first_q, 0.4)

    @cached_property
    def target_policy(self) -> TabularPolicy:
        return TabularPolicy.epsilon_greedy(self._first_q, 0.1)

    @cached_property
    def _first_q(self) -> Floats:
        q: Floats = self._model.mdp.optimal_q()[0]
        return q.round(10)  # Ties must not hang on rounding.

    def draw(self, state: int) -> str:
        grid = self._grid.copy()
        grid.flat[state] = "@"
        return "\n".join(map("".join, grid))


def _read_map(layout: str | Sequence[str]) -> NDArray[np.str_]:
    """(rows, columns) of characters, from a list of rows or from rows split by space or `/`."""
    text = layout if isinstance(layout, str) else " ".join(map(str, np.ravel(layout)))
    rows = text.translate(_FROZEN_LAKE).replace("/", " ").split()
    if strange := set("".join(rows)) - set("SGP#."):
        raise InputError(f"the layout has {min(strange)!r}, which is not one of S, G, P, # and .")
    if len(widths := set(map(len, rows))) > 1:
        raise InputError(f"the layout's rows differ in length: {sorted(widths)}")
    if "S" not in text:
        raise InputError("the layout has no start S")
    return np.array([list(row) for row in rows])


make_vec = vectorised(GridworldEnv)
