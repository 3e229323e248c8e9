"""Following one environment through its episodes, in indices. Both loggers are built on this."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

from offline_eval.arrays import as_floats
from offline_eval.data.checks import within_range
from offline_eval.data.journal import STEP
from offline_eval.errors import MAX_HORIZON, InputError
from offline_eval.recording.writer import LogWriter
from offline_eval.tabular.policy import SUM_TOLERANCE

Ask = Callable[[Any], Any]  # an observation → the probability of each action

_pack = STEP.pack


class Track:
    """The episode under way. A step is `act`, then the environment's step, then `observe`.

    What would make the log unreadable later is refused here, at the step that causes it.
    """

    def __init__(self, writer: LogWriter, ask: Ask | None) -> None:
        metadata = writer.metadata
        self.state: int | None = None  # None between episodes
        self._writer = writer
        self._steps = bytearray()
        self._action, self._prob = 0, math.nan
        self._ask = ask
        self._table = metadata.sources[0].policy
        # Whether a step that comes with no probability needs a closer look.
        self._wary = True
        low, high = metadata.reward_range or (-math.inf, math.inf)
        self._low, self._high = max(low, -sys.float_info.max), min(high, sys.float_info.max)
        self._limit = metadata.horizon or MAX_HORIZON
        self._length = 0

    def start(self, state: int) -> None:
        """Begin an episode. The one under way, if any, is cut short."""
        if self._length:
            self.end()
        self.state = state

    def act(self, action: int, prob: Any) -> None:
        """Note the action about to be taken, and its probability if the agent gives it."""
        self._action = action
        if prob is not None or self._wary:
            self._weigh(prob)
        elif self._table is not None:
            probs = self._table.probs
            if not (probs if probs.ndim == 2 else probs[self._length]).item(self.state, action):
                raise self._impossible(0)

    def observe(self, state: int, reward: Any, terminated: bool, truncated: bool) -> None:
        """Record the outcome of the action."""
        reward = float(reward)
        if not self._low <= reward <= self._high or self._length == self._limit:
            self._check_step(reward)
        self._steps += _pack(self.state, self._action, reward, self._prob)
        self._length += 1
        self.state = state
        if terminated or truncated:
            self.end(terminated)

    def end(self, terminated: bool = False) -> None:
        """Write the episode under way, if it has a step."""
        steps, final_state = self._steps, self.state
        self._steps, self._length, self.state = bytearray(), 0, None
        if steps and final_state is not None:
            self._writer.write(steps, final_state, terminated)

    def _weigh(self, prob: Any) -> None:
        writer = self._writer
        if prob is not None and (self._ask or self._table):
            raise InputError("give behavior_policy or each step's action probability, not both")
        if self._ask:
            prob = self._asked(self._ask)
        if writer.logged_probs is (prob is None):
            raise InputError("give the action's probability at every step, or at none")
        if prob is not None:
            self._prob = self._checked(prob)
        writer.logged_probs = self._wary = prob is not None
        if not self._wary:
            self.act(self._action, None)

    def _asked(self, ask: Ask) -> float:
        metadata = self._writer.metadata
        answer = ask(metadata.states.element(self.state or 0))
        if isinstance(answer, Mapping):
            by_index = {metadata.actions.index(action): p for action, p in answer.items()}
            answer = [by_index.get(action, 0) for action in range(metadata.actions.size)]
        row: list[float] = as_floats("action probabilities", answer).ravel().tolist()
        if not (
            len(row) == metadata.actions.size
            and min(row) >= 0
            and abs(sum(row) - 1) <= SUM_TOLERANCE
        ):
            raise InputError(
                f"behavior_policy gave {answer!r} {self._place()}, not "
                f"{metadata.actions.size} action probabilities that sum to 1"
            )
        return row[self._action]

    def _checked(self, prob: Any) -> float:
        values = [prob] if isinstance(prob, float) else as_floats("action_prob", prob).ravel()
        if len(values) != 1:
            raise InputError(f"action_prob is the probability of the action taken, not {prob!r}")
        if not 0 < values[0] <= 1 + SUM_TOLERANCE:
            raise self._impossible(values[0])
        return min(float(values[0]), 1.0)

    def _impossible(self, prob: float) -> InputError:
        hint = " (if this is a log-probability, take exp)" if prob < 0 else ""
        return InputError(
            f"the action {self._writer.metadata.actions.label(self._action)} {self._place()} has "
            f"probability {prob:g}; that of a logged action must be above 0 and at most 1{hint}"
        )

    def _check_step(self, reward: float) -> None:
        if self._length == self._limit:
            raise InputError(
                f"the episode goes on past the limit of {self._limit:,} steps; "
                "put a gymnasium.wrappers.TimeLimit just inside the logger"
            )
        bounds = self._writer.metadata.reward_range
        if not within_range(reward, reward, bounds):
            wanted = f"in reward_range {bounds}" if math.isfinite(reward) else "a finite number"
            raise InputError(f"the reward {self._place()} is {reward}; it must be {wanted}")

    def _place(self) -> str:
        return (
            f"at state {self._writer.metadata.states.label(self.state or 0)}, step {self._length}"
        )
