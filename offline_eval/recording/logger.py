"""The wrapper that logs a Gymnasium environment."""

from typing import Any, SupportsFloat

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from offline_eval.errors import InputError
from offline_eval.files import PathLike
from offline_eval.recording.recorder import Behavior, Recorder
from offline_eval.tabular.gym_model import wrappers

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
        self._state_index = self._recorder.metadata.states.index
        self._action_index = self._recorder.metadata.actions.index
        self._autoresetting = [w for w in wrappers(env) if isinstance(w, gym.wrappers.Autoreset)]

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The spec of the environment alone: a copy made from it must not write to this log."""
        return self.env.spec

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Begin an episode. One that is under way is kept, as cut short."""
        self._recorder.check_open()
        result = self.env.reset(seed=seed, options=options)
        self._track.start(self._state_index(result[0]))
        self._recorder.started = True
        return result

    def step(self, action: Any, action_prob: float | None = None) -> StepResult:
        """Take a step. `action_prob` is the probability with which the agent chose `action`."""
        track = self._track
        if track.state is None:
            return self._step_between_episodes(action)
        track.act(self._action_index(action), action_prob)
        try:
            result = observation, reward, terminated, truncated, _ = self.env.step(action)
            track.observe(self._state_index(observation), reward, terminated, truncated)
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
            self._track.start(self._state_index(result[0]))
        return result
