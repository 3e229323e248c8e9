"""Many copies of a TabularEnv, stepped by array operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from offline_eval.arrays import Bools, Floats, Ints
from offline_eval.errors import InputError, check_count
from offline_eval.tabular.mdp import TabularMDP
from offline_eval.tabular.simulation import ObservedMDP
from offline_eval.tabular.spaces import Range

from .tabular_env import TabularEnv


class TabularVectorEnv(VectorEnv[Ints, Ints, Any]):
    """`num_envs` copies of an MDP or a TabularEnv. One that ends restarts at the next step."""

    metadata = {**TabularEnv.metadata, "autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self, env: TabularMDP | TabularEnv, num_envs: int = 1, max_episode_steps: int | None = None
    ) -> None:
        self.single_env = env if isinstance(env, TabularEnv) else TabularEnv(env)
        self.num_envs = check_count("num_envs", num_envs)
        self.time_limit = self.single_env.time_limit
        if max_episode_steps is not None:
            given = check_count("max_episode_steps", max_episode_steps)
            self.time_limit = min(self.time_limit, given)
        self.model = ObservedMDP.of(self.single_env, self.time_limit)
        self.mdp = self.model.mdp if self.model.shown is None else None
        self.render_mode = self.single_env.render_mode
        self.single_observation_space = self.single_env.observation_space
        self.single_action_space = self.single_env.action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._states = np.full(num_envs, -1)  # −1 until the first reset
        self._steps = np.zeros(num_envs, dtype=np.int64)
        self._ended = np.zeros(num_envs, dtype=bool)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Ints, dict[str, Any]]:
        super().reset(seed=seed)
        chosen = (options or {}).get("reset_mask", True)
        self._restart(np.asarray(chosen, dtype=bool) | (self._states < 0))
        return self._observations(), {}

    def step(self, actions: Ints) -> tuple[Ints, Floats, Bools, Bools, dict[str, Any]]:
        if self._states[0] < 0:
            raise gym.error.ResetNeeded("no episode is running: call reset() first")
        if np.shape(actions) != (self.num_envs,):
            raise InputError(f"actions needs shape ({self.num_envs},), not {np.shape(actions)}")
        simulator, n_actions = self.single_env.simulator, self.model.mdp.n_actions
        pairs = self._states * n_actions + Range(n_actions).indices(actions)
        # Copies that have ended take a step too, which their restart then discards.
        going = ~self._ended
        outcomes = simulator.outcomes(self._steps * going, pairs, self.np_random)
        rewards = np.where(going, simulator.rewards(outcomes, self.np_random), 0.0)
        self._states[:] = simulator.next_state[outcomes]
        self._steps += 1
        self._restart(~going)
        terminated, truncated = simulator.terminal[outcomes] & going, self._steps == self.time_limit
        self._ended = terminated | truncated
        return self._observations(), rewards, terminated, truncated, {}

    def render(self) -> tuple[str, ...] | None:
        return tuple(map(self.single_env.draw, self._states)) if self.render_mode else None

    def _restart(self, chosen: Bools) -> None:
        self._states[chosen] = self.single_env.simulator.starts(int(chosen.sum()), self.np_random)
        self._steps[chosen] = 0
        self._ended[chosen] = False

    def _observations(self) -> Ints:
        return np.array(self.model.observe(self._states))


def vectorised(make: Callable[..., TabularEnv]) -> Callable[..., TabularVectorEnv]:
    """The `vector_entry_point` of an environment class."""

    def make_vec(
        num_envs: int = 1, max_episode_steps: int | None = None, **options: Any
    ) -> TabularVectorEnv:
        return TabularVectorEnv(make(**options), num_envs, max_episode_steps)

    return make_vec
