"""Any TabularMDP as a Gymnasium environment."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from offline_eval.arrays import Ints, as_floats
from offline_eval.errors import InputError
from offline_eval.tabular.mdp import TabularMDP
from offline_eval.tabular.policy import PolicyLike, TabularPolicy
from offline_eval.tabular.simulation import ObservedMDP, Simulator
from offline_eval.tabular.spaces import Range


class TabularEnv(gym.Env[Any, Any]):
    """An environment that samples from `mdp` and truncates at its horizon.

    With `observations`, one index for each state, the agent is shown that in place of the state.
    """

    metadata = {"render_modes": ["ansi"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self,
        mdp: TabularMDP,
        *,
        observations: ArrayLike | None = None,
        render_mode: str | None = None,
    ) -> None:
        if not isinstance(mdp, TabularMDP):
            raise InputError(f"mdp must be a TabularMDP, not {type(mdp).__name__}")
        if render_mode not in (None, "ansi"):
            raise InputError(f"render_mode must be 'ansi' or None, not {render_mode!r}")
        shown = None if observations is None else _check_observations(observations, mdp.n_states)
        self._model = ObservedMDP(mdp, shown)
        self._actions = Range(mdp.n_actions)
        self.observation_space = gym.spaces.Discrete(self._model.n_observations)
        self.action_space = gym.spaces.Discrete(mdp.n_actions)
        self.time_limit = mdp.horizon
        self.render_mode = render_mode
        self._state = self._step = 0
        self._running = False

    @property
    def model(self) -> ObservedMDP | None:
        """The true model, hidden states included. None once a subclass changes the sampling."""
        kind = type(self)
        intact = kind.step is TabularEnv.step and kind.reset is TabularEnv.reset
        return self._model if intact else None

    @property
    def mdp(self) -> TabularMDP | None:
        """The MDP over the observations. None if they hide part of the state."""
        return self.model.mdp if self.model and self.model.shown is None else None

    @cached_property
    def behavior_policy(self) -> TabularPolicy:
        """The policy that usually logs this environment."""
        return TabularPolicy.uniform(self._model.n_observations, self._actions.size)

    @cached_property
    def target_policy(self) -> TabularPolicy:
        """The policy that is usually evaluated in this environment."""
        return TabularMDP.from_env(self).optimal_policy()

    @cached_property
    def simulator(self) -> Simulator:
        return Simulator(self._model.mdp)

    def value(self, policy: PolicyLike, gamma: float = 1.0) -> float:
        """The exact value of a policy over the observations."""
        return ObservedMDP.of(self, None).value(policy, gamma)

    def everywhere(self, *probs: float) -> TabularPolicy:
        """The policy with these action probabilities at every observation."""
        return TabularPolicy(np.tile(probs, (self._model.n_observations, 1)))

    def draw(self, state: int) -> str:
        """A state as text."""
        return f"observation {self._model.observe(state)}"

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self.simulator.starts(1, self.np_random).item()
        self._step, self._running = 0, True
        return int(self._model.observe(self._state)), {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if not self._running:
            raise gym.error.ResetNeeded("no episode is running: call reset() first")
        simulator, rng = self.simulator, self.np_random
        pair = self._state * self._actions.n + self._actions.index(action)
        outcome = simulator.outcome(self._step, pair, rng)
        self._state = simulator.next_state.item(outcome)
        self._step += 1
        terminated, truncated = bool(simulator.terminal[outcome]), self._step == self.time_limit
        self._running = not (terminated or truncated)
        reward = float(simulator.rewards(outcome, rng))
        return int(self._model.observe(self._state)), reward, terminated, truncated, {}

    def render(self) -> str | None:
        return self.draw(self._state) if self.render_mode else None


def _check_observations(observations: ArrayLike, n_states: int) -> Ints:
    shown = as_floats("observations", observations)
    if shown.shape != (n_states,):
        raise InputError(f"observations needs shape ({n_states},), one a state, not {shown.shape}")
    return Range(n_states).indices(shown)
