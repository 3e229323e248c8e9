"""The wrapper that logs a Gymnasium environment."""

from math import nan
from typing import Any, SupportsFloat

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from offline_eval.errors import InputError
from offline_eval.files import PathLike
from offline_eval.recording.recorder import Behavior, Recorder
from offline_eval.tabular.gym_model import wrappers
from offline_eval.tabular.spaces import Range

StepResult = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


class EpisodeLogger(gym.Wrapper[Any, Any, Any, Any]):
    """Log every episode to the HDF5 file `path`, changing nothing that the agent sees.

    `behavior_policy` is optional. It is a table of action probabilities, copied now, or for an
    agent that learns, a function from an observation to its probabilities, asked at each step.
    The agent may instead pass `action_prob` to every `step`.

    A finished episode survives a killed process, and `load_dataset` reads it at once. The file
    itself appears on `close`, or when the program ends.
    """

    keeps_model = True

    def __init__(
        self,
        env: gym.Env[Any, Any],
        path: PathLike,
        behavior_policy: Behavior = None,
        *,
        overwrite: bool = False,
        append: bool = False,
        reward_range: tuple[float, float] | None = None,
        notes: str = "",
    ) -> None:
        if not isinstance(env, gym.Env):
            raise InputError(
                f"EpisodeLogger wraps a gymnasium.Env, not {env!r}; "
                "VectorEpisodeLogger wraps a vector environment"
            )
        super().__init__(env)
        self._recorder = Recorder(
            env,
            path,
            behavior_policy,
            overwrite=overwrite,
            append=append,
            reward_range=reward_range,
            notes=notes,
        )
        self._track = self._recorder.tracks[0]
        self._cleared = self._recorder.probabilities.cleared
        self._states = states = self._recorder.metadata.states
        self._actions = actions = self._recorder.metadata.actions
        self._n_actions = actions.size
        # An int below these is its own index, which saves a call in the commonest case.
        self._plain_states, self._plain_actions = (
            space.size if space == Range(space.size) else 0 for space in (states, actions)
        )
        self._autoresetting = [w for w in wrappers(env) if isinstance(w, gym.wrappers.Autoreset)]

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The spec of the environment alone: a copy made from it must not write to this log."""
        return self.env.spec

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Begin an episode. One that is under way is kept, as cut short."""
        result = self.env.reset(seed=seed, options=options)
        self._track.start(self._states.index(result[0]))
        self._recorder.started = True
        return result

    def step(self, action: Any, action_prob: float | None = None) -> StepResult:
        """Take a step. `action_prob` is the probability with which the agent chose `action`."""
        track = self._track
        state = track.state
        if state is None:
            return self._step_between_episodes(action)
        plain = type(action) is int and 0 <= action < self._plain_actions
        chosen = action if plain else self._actions.index(action)
        prob = nan
        if action_prob is not None or not self._cleared[state * self._n_actions + chosen]:
            prob = self._recorder.probabilities.find(track.length, state, chosen, action_prob)
        try:
            result = seen, reward, terminated, truncated, _ = self.env.step(action)
            plain = type(seen) is int and 0 <= seen < self._plain_states
            track.add(chosen, prob, reward, seen if plain else self._states.index(seen))
            if terminated or truncated:
                track.end(terminated)
        except BaseException:
            self._recorder.cut()
            raise
        return result

    def close(self) -> None:
        """Finish the file and close the environment."""
        try:
            self._recorder.close()
        finally:
            self.env.close()

    def _step_between_episodes(self, action: Any) -> StepResult:
        self._recorder.check_started()
        restarts = any(layer.autoreset for layer in self._autoresetting)
        result = self.env.step(action)
        if restarts:
            self._track.start(self._states.index(result[0]))
        return result
