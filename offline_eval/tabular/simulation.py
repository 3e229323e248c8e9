"""Sampling from a known MDP, many episodes side by side."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from offline_eval.arrays import Bools, Floats, Ints, ratio
from offline_eval.tabular import gym_model
from offline_eval.tabular.alignment import align
from offline_eval.tabular.mdp import TabularMDP
from offline_eval.tabular.policy import PolicyLike, TabularPolicy, as_policy
from offline_eval.tabular.spaces import Range


@dataclass(frozen=True, eq=False)
class ObservedMDP:
    """An MDP, and what the agent is shown of it."""

    mdp: TabularMDP
    shown: Ints | None = None  # (S,) the observation of each state; None: the state itself

    @classmethod
    def of(cls, env: gym.Env[Any, Any] | TabularMDP, horizon: int | None) -> ObservedMDP:
        """The exact model of an environment, hidden or not; an InputError if there is none."""
        if isinstance(env, TabularMDP):
            own = cls(env)
        elif isinstance(found := getattr(env.unwrapped, "model", None), cls):
            gym_model.check_wrappers(env)
            own, horizon = found, gym_model.time_limit(env) if horizon is None else horizon
        else:
            return cls(TabularMDP.from_env(env, horizon))
        return own if horizon is None else replace(own, mdp=own.mdp.with_horizon(horizon))

    @property
    def n_observations(self) -> int:
        return self.mdp.n_states if self.shown is None else int(self.shown.max()) + 1

    def observe(self, states: Any) -> Any:
        """The observation of a state, or of each of an array of them."""
        return states if self.shown is None else self.shown[states]

    def over_states(self, policy: PolicyLike) -> TabularPolicy:
        """A policy over the observations, as one over the states."""
        fitted = align(as_policy(policy), Range(self.n_observations), Range(self.mdp.n_actions))
        return fitted if self.shown is None else TabularPolicy(fitted.probs[..., self.shown, :])

    def value(self, policy: PolicyLike, gamma: float = 1.0) -> float:
        """The exact value of a policy over the observations."""
        return self.mdp.value(self.over_states(policy), gamma)


class Categorical:
    """Rows of probabilities, laid end to end. A draw is a position in that flat list."""

    def __init__(self, cumulative: Floats, widths: Ints) -> None:
        self._cumulative = cumulative  # within each row, ending at exactly 1
        self._last = np.cumsum(widths) - 1
        self._first = self._last - widths + 1
        self._width = int(widths.max())
        self._ragged = int(widths.min()) < self._width

    @classmethod
    def from_table(cls, probs: Floats) -> Categorical:
        """One row for each index but the last."""
        cumulative = probs.reshape(-1, probs.shape[-1]).cumsum(axis=1)
        cumulative = ratio(cumulative, cumulative[:, -1:], otherwise=1.0)
        return cls(cumulative.ravel(), np.full(len(cumulative), probs.shape[-1]))

    @classmethod
    def from_rows(cls, probs: Floats, widths: Ints) -> Categorical:
        """Rows of unequal width."""
        cumulative = np.cumsum(probs)
        totals = cumulative[np.cumsum(widths) - 1]
        cumulative -= np.repeat(np.append(0.0, totals[:-1]), widths)
        cumulative /= np.repeat(np.diff(totals, prepend=0.0), widths)
        return cls(cumulative, widths)

    def draw(self, rows: Ints, rng: np.random.Generator) -> Ints:
        """Draw from each of these rows, by one binary search that runs in all of them at once."""
        position = self._first.take(rows) if self._ragged else rows * self._width
        if self._width == 1:
            return position
        uniform = rng.random(len(rows))
        last = self._last.take(rows) if self._ragged else None
        remaining = self._width
        while half := remaining // 2:
            if last is None:
                threshold = self._cumulative[half - 1 :].take(position)
            else:
                threshold = self._cumulative.take(np.minimum(position + (half - 1), last))
            beyond = threshold <= uniform
            position += beyond if half == 1 else beyond * half
            remaining -= half
        return position

    def draw_one(self, row: int, rng: np.random.Generator) -> int:
        """Draw from one row."""
        bounds = self._first.item(row), self._last.item(row)
        return bisect_right(self._cumulative.data, rng.random(), *bounds)


class Rollouts(NamedTuple):
    """E episodes of N steps in all, one after another."""

    states: Ints  # (N,)
    actions: Ints  # (N,)
    rewards: Floats  # (N,)
    lengths: Ints  # (E,)
    terminated: Bools  # (E,)
    final_states: Ints  # (E,)


class Simulator:
    """The M outcomes of all of an MDP's stretches in one list, so that a step is one index."""

    def __init__(self, mdp: TabularMDP) -> None:
        def joined(name: str) -> Any:
            return np.concatenate([getattr(stretch, name) for stretch in mdp.stretches])

        self.mdp = mdp
        self.next_state: Ints = joined("next_state")  # (M,)
        self.terminal: Bools = joined("terminal")  # (M,)
        self._reward: Floats = joined("reward")
        self._reward_std: Floats | None = None
        if (variance := joined("reward_variance")).any():
            self._reward_std = np.sqrt(variance)
        state, action = np.divmod(joined("cell"), mdp.n_actions)
        self._state = state.astype(np.min_scalar_type(mdp.n_states - 1))
        self._action = action.astype(np.min_scalar_type(mdp.n_actions - 1))
        self._start = np.cumsum(mdp.start)
        self._start /= self._start[-1]
        self._n_pairs = mdp.n_states * mdp.n_actions
        widths = np.concatenate([np.bincount(stretch.cell) for stretch in mdp.stretches])
        self._outcomes = Categorical.from_rows(joined("prob"), widths)
        stretch_at = np.searchsorted(mdp.first_steps, np.arange(mdp.horizon), side="right") - 1
        self._first_row = stretch_at * self._n_pairs  # (H,)

    def starts(self, size: int, rng: np.random.Generator) -> Ints:
        """Draw start states."""
        return self._start.searchsorted(rng.random(size), side="right")

    def outcomes(self, steps: Ints | int, pairs: Ints, rng: np.random.Generator) -> Ints:
        """Draw what follows each pair s·A + a at its step."""
        return self._outcomes.draw(pairs + self._first_row[steps], rng)

    def outcome(self, step: int, pair: int, rng: np.random.Generator) -> int:
        """Draw what follows one pair."""
        return self._outcomes.draw_one(pair + self._first_row.item(step), rng)

    def rewards(self, outcomes: Ints | int, rng: np.random.Generator) -> Any:
        """Draw the reward of an outcome, or of each of an array of them."""
        mean = self._reward[outcomes]
        if self._reward_std is None:
            return mean
        return mean + self._reward_std[outcomes] * rng.standard_normal(mean.shape)

    def run(
        self, choices: Categorical, per_step: bool, episodes: int, rng: np.random.Generator
    ) -> Rollouts:
        """Play episodes to their end or the horizon. `choices` is the policy's table."""
        alive, states = np.arange(episodes), self.starts(episodes, rng)
        lengths = np.full(episodes, self.mdp.horizon)
        may_end = self.terminal.any()
        history = []
        for step in range(self.mdp.horizon):
            if per_step:
                pairs = choices.draw(states + step * self.mdp.n_states, rng) - step * self._n_pairs
            else:
                pairs = choices.draw(states, rng)
            outcomes = self.outcomes(step, pairs, rng)
            history.append((alive, outcomes))
            if may_end and (ended := self.terminal.take(outcomes)).any():
                lengths[alive[ended]] = step + 1
                going = np.flatnonzero(~ended)
                if not len(going):
                    break
                alive, outcomes = alive.take(going), outcomes.take(going)
            states = self.next_state.take(outcomes)
        stops = np.cumsum(lengths)
        firsts = stops - lengths
        path = np.empty(stops[-1], dtype=np.int64)
        for step, (alive, outcomes) in enumerate(history):
            path[step:][firsts.take(alive)] = outcomes
        last = path[stops - 1]
        steps = self._state.take(path), self._action.take(path), self.rewards(path, rng)
        return Rollouts(*steps, lengths, self.terminal[last], self.next_state[last])


def mean_length(mdp: TabularMDP, policy: TabularPolicy) -> float:
    """The mean length of an episode with no time limit, where policy and MDP are stationary.

    An episode that never ends counts as 10^12 steps.
    """
    from scipy.sparse import csc_array, eye_array
    from scipy.sparse.linalg import spsolve

    dynamics, size = mdp.at(0), mdp.n_states
    chance = policy.probs.ravel()[dynamics.cell] * dynamics.prob * ~dynamics.terminal
    moves = dynamics.state[dynamics.cell], dynamics.next_state
    chain = csc_array((chance * (1 - 1e-12), moves), shape=(size, size))
    return float(mdp.start @ spsolve(eye_array(size, format="csc") - chain, np.ones(size)))
