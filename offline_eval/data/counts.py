"""The sufficient statistic: visits and reward moments for each observed (t, s, a, s')."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from offline_eval.arrays import Floats, Ints, group_keys, runs, sort_with_order, sum_by
from offline_eval.data.episodes import Episodes
from offline_eval.errors import InputError

# Steps worked on at a time, so that the temporaries stay in the processor's cache.
_BLOCK_STEPS = 1 << 18
_DENSE_KEYS = 1 << 22


class Tally(NamedTuple):
    """Visits and reward moments for each distinct key, in ascending order of key."""

    keys: Ints
    visits: Floats
    mean: Floats
    scatter: Floats  # Σ (r − mean)²

    def select(self, which: NDArray[Any] | slice) -> Tally:
        return Tally(self.keys[which], self.visits[which], self.mean[which], self.scatter[which])

    def regroup(self, keys: Ints) -> Tally:
        """Give each entry a new key, and merge the entries that then share one."""
        distinct, group = group_keys(keys)
        size = len(distinct)
        # Sums run around one member of each group, so that equal rewards stay exactly equal.
        centre = np.empty(size)
        centre[group] = self.mean
        offset = self.mean - centre[group]
        visits = sum_by(group, self.visits, size)
        shift = sum_by(group, self.visits * offset, size) / visits
        scatter = sum_by(group, self.scatter + self.visits * (offset - shift[group]) ** 2, size)
        return Tally(distinct, visits, centre + shift, scatter)


def join_tallies(tallies: Sequence[Tally]) -> Tally:
    """Put tallies end to end. The keys are then in no order: `regroup` them."""
    return Tally(*map(np.concatenate, zip(*tallies, strict=True)))


@dataclass(frozen=True, eq=False)
class Counts:
    """A tally whose key is (t · S·A + s·A + a) · (S + 2) + successor.

    The successor is the next state, S after termination, or S + 1 where the episode went on but
    its next state was not recorded. Counts of disjoint episodes add up: see `merge_counts`.
    """

    n_states: int
    n_actions: int
    tally: Tally
    reward_span: tuple[float, float]  # the lowest and the highest reward seen

    @property
    def keys_per_step(self) -> int:
        return self.n_states * self.n_actions * (self.n_states + 2)

    @cached_property
    def step(self) -> Ints:
        return self.tally.keys // self.keys_per_step

    @cached_property
    def transition(self) -> Ints:
        """The key without its step."""
        return self.tally.keys - self.step * self.keys_per_step

    @cached_property
    def pair(self) -> Ints:
        return self.transition // (self.n_states + 2)

    @cached_property
    def successor(self) -> Ints:
        return self.transition - self.pair * (self.n_states + 2)

    @property
    def n_steps(self) -> int:
        """The number of steps t that have counts: the length of the longest episode."""
        return int(self.step[-1]) + 1

    @cached_property
    def starts(self) -> Floats:
        """(S,) How many episodes began in each state."""
        first = self.entries(0, 1)
        return sum_by(self.pair[first] // self.n_actions, self.tally.visits[first], self.n_states)

    def entries(self, first_step: int, stop: int) -> slice:
        """The entries with first_step ≤ t < stop."""
        return slice(*self.step.searchsorted([first_step, stop]))

    def before(self, horizon: int) -> Counts:
        """The counts of the steps t < horizon."""
        if self.n_steps <= horizon:
            return self
        return replace(self, tally=self.tally.select(self.entries(0, horizon)))


def merge_counts(parts: Sequence[Counts]) -> Counts:
    """Add up the counts of disjoint sets of episodes."""
    if len(parts) == 1:
        return parts[0]
    joined = join_tallies([part.tally for part in parts])
    lows, highs = zip(*(part.reward_span for part in parts), strict=True)
    return replace(parts[0], tally=joined.regroup(joined.keys), reward_span=(min(lows), max(highs)))


def count(episodes: Episodes, n_states: int, n_actions: int, folds: int = 1) -> list[Counts]:
    """Count episodes in one pass, for each of `Episodes.folds`."""
    per_step, longest = n_states * n_actions * (n_states + 2), int(episodes.lengths.max())
    if per_step * longest * folds >= 1 << 63:
        raise InputError(
            f"{n_states:,} states, {n_actions:,} actions and {longest:,} steps "
            "are above the limit: steps × states² × actions must stay below 2^63"
        )
    span = per_step * longest * folds
    # Each block is binned into a whole table, so it must not be much smaller than that.
    blocks = list(episodes.pieces(max(_BLOCK_STEPS, span)))
    transitions: Iterable[Ints] = (_transitions(block, n_states, n_actions) for block in blocks)
    occurring, room = None, min(_DENSE_KEYS, 8 * episodes.n_steps)
    if len(blocks) == 1 and span > room and per_step <= 32 * episodes.n_steps:
        # Few of the conceivable transitions occur. Numbering those may make the table fit.
        occurring, *transitions = group_keys(*transitions)
    width = per_step if occurring is None else len(occurring)
    span = width * longest * folds
    # Sums that wrap around on the way still end in range.
    clock: Ints = np.arange(max(block.n_steps for block in blocks), dtype=_key_type(span)) * width

    def keys_of(block: Episodes, transition: Ints) -> Ints:
        base = (block.folds(folds) * longest - block.offsets[:-1]) * width
        keys: Ints = np.repeat(base.astype(clock.dtype), block.lengths)
        keys += clock[: block.n_steps]
        keys += transition
        return keys.astype(np.int64, copy=False)

    # Rewards are measured from a typical one, or a large constant would drown their variance.
    centre, extremes = float(episodes.rewards[0]), []

    def excess_of(block: Episodes) -> Floats:
        extremes.extend([float(block.rewards.min()), float(block.rewards.max())])
        return np.asarray(np.subtract(block.rewards, centre, dtype=np.float64))

    steps = zip(map(keys_of, blocks, transitions), map(excess_of, blocks), strict=True)
    keys, visits, total, squares = _binned(steps, span) if span <= room else _sorted(steps)
    scatter = squares - total**2 / visits
    scatter[scatter < 1e-11 * squares] = 0  # What is left of equal rewards is rounding.
    layer, transition = np.divmod(keys, width)
    keys = layer % longest * per_step + (transition if occurring is None else occurring[transition])
    tally = Tally(keys, visits.astype(np.float64), centre + total / visits, scatter)
    edges, seen = layer.searchsorted(np.arange(folds + 1) * longest), (min(extremes), max(extremes))
    pieces = map(slice, edges[:-1], edges[1:])
    return [Counts(n_states, n_actions, tally.select(piece), seen) for piece in pieces]


def _key_type(span: int) -> type[np.signedinteger[Any]]:
    return np.int32 if span < 1 << 31 else np.int64


def _transitions(block: Episodes, n_states: int, n_actions: int) -> Ints:
    """(N,) (s·A + a) · (S + 2) + successor."""
    keys: Ints = block.states.astype(_key_type(n_states * n_actions * (n_states + 2)))
    keys *= n_actions
    keys += block.actions
    keys *= n_states + 2
    keys += block.successors(n_states)
    return keys


def _binned(steps: Iterable[tuple[Ints, Floats]], span: int) -> tuple[Ints, Ints, Floats, Floats]:
    """The keys that occur, and the number, sum and sum of squares of the values of each."""
    sums: list[Any] = []
    for keys, values in steps:
        own = [np.bincount(keys, weights, span) for weights in (None, values, values**2)]
        sums = list(map(operator.iadd, sums, own)) or own
    keys = np.flatnonzero(sums[0] != 0)
    return keys, sums[0][keys], sums[1][keys], sums[2][keys]


def _sorted(steps: Iterable[tuple[Ints, Floats]]) -> tuple[Ints, Ints, Floats, Floats]:
    """The same, for keys that span too much for a table."""
    keys, values = map(np.concatenate, zip(*steps, strict=True))
    keys, order = sort_with_order(keys)
    firsts, values = runs(keys)[0], values[order]
    total, squares = np.add.reduceat(values, firsts), np.add.reduceat(values**2, firsts)
    return keys[firsts], np.diff(firsts, append=len(keys)), total, squares
