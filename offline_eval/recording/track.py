"""Following one environment through its episodes, in indices. Both loggers are built on this."""

import math
import sys
from typing import Any

from offline_eval.data.checks import within_range
from offline_eval.data.journal import STEP
from offline_eval.errors import MAX_HORIZON, InputError
from offline_eval.recording.writer import LogWriter

_pack = STEP.pack


class Track:
    """The episode under way. What would make the log unreadable is refused at its own step."""

    __slots__ = ("_high", "_limit", "_low", "_rows", "_writer", "length", "state")

    def __init__(self, writer: LogWriter) -> None:
        metadata = writer.metadata
        self.state: int | None = None  # None between episodes
        self.length = 0
        self._writer = writer
        self._rows = bytearray()
        low, high = metadata.reward_range or (-math.inf, math.inf)
        self._low, self._high = max(low, -sys.float_info.max), min(high, sys.float_info.max)
        # A table for each step is a time limit too, where the environment has none.
        table = metadata.sources[0].policy
        self._limit = metadata.horizon or (table and table.horizon) or MAX_HORIZON

    def start(self, state: int) -> None:
        """Begin an episode. The one under way, if any, is cut short."""
        if self.length:
            self.end()
        self.state = state

    def add(self, action: int, prob: float, reward: Any, state: int) -> None:
        """Record a step that led to `state`."""
        reward = float(reward)
        if not (self._low <= reward <= self._high and self.length < self._limit):
            self._check_step(reward)
        self._rows += _pack(self.state, action, reward, prob)
        self.length += 1
        self.state = state

    def end(self, terminated: bool = False) -> None:
        """Write the episode under way, if it has a step."""
        rows, final_state = self._rows, self.state
        self._rows, self.length, self.state = bytearray(), 0, None
        if rows and final_state is not None:
            self._writer.write(rows, final_state, terminated)

    def _check_step(self, reward: float) -> None:
        if self.length == self._limit:
            raise InputError(
                f"the episode goes on past the limit of {self._limit:,} steps; "
                "put a gymnasium.wrappers.TimeLimit just inside the logger"
            )
        bounds = self._writer.metadata.reward_range
        if not within_range(reward, reward, bounds):
            wanted = f"in reward_range {bounds}" if math.isfinite(reward) else "a finite number"
            raise InputError(f"the reward at step {self.length} is {reward}; it must be {wanted}")
