"""The sufficient statistic: visits and reward moments for each observed (t, s, a, s')."""

from __future__ import annotations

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
_BLOCK_STEPS = 1 << 17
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
    blocks = list(episodes.pieces(_BLOCK_STEPS))
    transitions: Iterable[Ints] = (_transitions(block, n_states, n_actions) for block in blocks)
    room, occurring = min(_DENSE_KEYS, 16 * episodes.n_steps), None
    if room < per_step * longest * folds and per_step <= 32 * episodes.n_steps:
        # Few of the conceivable transitions occur. Numbering those may make the table fit.
        occurring, numbers = group_keys(np.concatenate(list(transitions)))
        transitions = np.split(numbers, np.cumsum([block.n_steps for block in blocks[:-1]]))
    width = per_step if occurring is None else len(occurring)
    span = width * longest * folds
    # Sums that wrap around on the way still end in range.
    clock = (np.arange(max(block.n_steps for block in blocks)) * width).astype(_key_type(span))

    def keys_of(block: Episodes, transition: Ints) -> Ints:
        base = (block.folds(folds) * longest - block.offsets[:-1]) * width
        keys = np.repeat(base.astype(clock.dtype), block.lengths)
        keys += clock[: block.n_steps]
        keys += transition
        return keys.astype(np.int64, copy=False)

    all_keys = map(keys_of, blocks, transitions)
    tally = (
        _tally_densely(blocks, all_keys, span)
        if span <= room
        else _tally_sorted(episodes, all_keys)
    )
    layer, transition = np.divmod(tally.keys, width)
    step_keys = layer % longest * per_step
    tally = tally._replace(
        keys=step_keys + (transition if occurring is None else occurring[transition])
    )
    seen = float(episodes.rewards.min()), float(episodes.rewards.max())
    edges = layer.searchsorted(np.arange(folds + 1) * longest)
    pieces = map(slice, edges[:-1], edges[1:])
    return [Counts(n_states, n_actions, tally.select(piece), seen) for piece in pieces]


def _key_type(span: int) -> type[np.int32 | np.int64]:
    return np.int32 if span < 1 << 31 else np.int64


def _transitions(block: Episodes, n_states: int, n_actions: int) -> Ints:
    """(N,) (s·A + a) · (S + 2) + successor."""
    keys: Ints = block.states.astype(_key_type(n_states * n_actions * (n_states + 2)))
    keys *= n_actions
    keys += block.actions
    keys *= n_states + 2
    keys += block.successors(n_states)
    return keys


def _tally_densely(blocks: list[Episodes], all_keys: Iterable[Ints], span: int) -> Tally:
    visits, moments = np.zeros(span, dtype=np.int64), np.zeros(span, dtype=np.complex128)
    centre = float(blocks[0].rewards[0])
    for block, keys in zip(blocks, all_keys, strict=True):
        np.add.at(visits, keys, 1)
        np.add.at(moments, keys, _moments(block.rewards, centre))
    keys = np.flatnonzero(visits != 0)
    return _tally(keys, visits[keys], moments[keys], centre)


def _tally_sorted(episodes: Episodes, all_keys: Iterable[Ints]) -> Tally:
    keys, order = sort_with_order(np.concatenate(list(all_keys)))
    firsts, centre = runs(keys)[0], float(episodes.rewards[0])
    moments = np.add.reduceat(_moments(episodes.rewards[order], centre), firsts)
    return _tally(keys[firsts], np.diff(firsts, append=len(keys)), moments, centre)


def _tally(keys: Ints, visits: Ints, moments: NDArray[np.complex128], centre: float) -> Tally:
    shift = moments.real / visits
    scatter = moments.imag - shift * moments.real
    scatter[scatter < 1e-11 * moments.imag] = 0  # What is left of equal rewards is rounding.
    return Tally(keys, visits.astype(np.float64), centre + shift, scatter)


def _moments(rewards: NDArray[Any], centre: float) -> NDArray[np.complex128]:
    """r + i·r², so that one scattered addition gathers both sums.

    Rewards are measured from a typical one, or a large constant would drown their variance.
    """
    moments = np.empty(len(rewards), dtype=np.complex128)
    np.subtract(rewards, centre, out=moments.real, dtype=np.float64)
    np.square(moments.real, out=moments.imag)
    return moments
