"""The pieces of a dataset that are read, and worked on, one at a time."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from offline_eval.arrays import Ints
from offline_eval.data.episodes import Episodes, count_endings, probs_or_nan
from offline_eval.data.metadata import Source
from offline_eval.errors import InputError

# Small enough to hold a few in memory, large enough that a task's overhead does not show.
PART_STEPS = 1 << 21


class Part(Protocol):
    """Whole episodes of at most about PART_STEPS steps. It pickles, to reach a worker."""

    @property
    def endings(self) -> Ints:
        """(L + 1, 2) How many episodes of each length did not, and did, terminate."""

    def read(self, with_probs: bool = True) -> Episodes:
        """The checked episodes, with the action probabilities that are stored, if wanted."""


@dataclass(frozen=True, eq=False)
class ShiftedPart:
    """A part of one log among several, whose sources come after those of the earlier logs."""

    part: Part
    earlier_sources: int

    @property
    def endings(self) -> Ints:
        return self.part.endings

    def read(self, with_probs: bool = True) -> Episodes:
        episodes = self.part.read(with_probs)
        return replace(episodes, sources=episodes.sources.astype(np.int32) + self.earlier_sources)


@dataclass(frozen=True, eq=False)
class SelectedPart:
    """Some of the episodes of a part, picked when it is read."""

    part: Part
    chosen: Ints
    endings: Ints

    @classmethod
    def of(cls, part: Part, chosen: Ints) -> SelectedPart:
        episodes = part.read(with_probs=False)
        endings = count_endings(episodes.lengths[chosen], episodes.terminated[chosen])
        return cls(part, chosen, endings)

    def read(self, with_probs: bool = True) -> Episodes:
        return self.part.read(with_probs).take(self.chosen)


def with_table_probs(episodes: Episodes, sources: tuple[Source, ...]) -> Episodes:
    """Fill in the action probabilities of the sources whose policy table is known."""
    present = np.flatnonzero(np.bincount(episodes.sources))
    probs = episodes.action_probs
    for index in present:
        policy = sources[index].policy
        if policy is None or sources[index].logged_probs:
            continue
        steps = episodes.steps() if policy.horizon else episodes.states
        if len(present) == 1:
            probs = policy.probability(steps, episodes.states, episodes.actions)
            break
        if probs is None or probs is episodes.action_probs:
            probs = probs_or_nan(episodes).copy()
        own = np.repeat(episodes.sources == index, episodes.lengths)
        probs[own] = policy.probability(steps[own], episodes.states[own], episodes.actions[own])
    if probs is None or probs is episodes.action_probs:
        return episodes
    if not probs.all():
        step = int((probs == 0).argmax())
        raise InputError(
            f"the log takes action {episodes.actions[step]} in state {episodes.states[step]}, "
            "to which its behavior policy gives probability 0"
        )
    return replace(episodes, action_probs=probs)
