"""Matching a policy's rows and columns to the spaces of a log or a model."""

from collections.abc import Iterable

import numpy as np

from offline_eval.arrays import Ints
from offline_eval.errors import InputError
from offline_eval.tabular.policy import TabularPolicy
from offline_eval.tabular.spaces import Labels, Range, Space


def align(policy: TabularPolicy, states: Space, actions: Space) -> TabularPolicy:
    """Return `policy` numbered as these spaces are.

    A policy that knows its own spaces is matched by label, and the states that it does not name
    are left undefined. A bare table must have the right shape.
    """
    rows = _positions("states", policy.states, policy.n_states, states)
    columns = _positions("actions", policy.actions, policy.n_actions, actions)
    if rows is None and columns is None:
        return policy.with_spaces(states, actions)
    probs = policy.probs
    if rows is not None:
        probs = np.zeros((*probs.shape[:-2], states.size, policy.n_actions))
        probs[..., rows[rows >= 0], :] = policy.probs[..., rows >= 0, :]
    if columns is not None:
        stray = (columns < 0) & probs.reshape(-1, policy.n_actions).any(axis=0)
        if stray.any():
            label = (policy.actions or Range(policy.n_actions)).label(int(stray.argmax()))
            raise InputError(f"the policy takes the action {label!r}, which is not in {actions}")
        narrow, probs = probs, np.zeros((*probs.shape[:-1], actions.size))
        probs[..., columns[columns >= 0]] = narrow[..., columns >= 0]
    return TabularPolicy(probs, states=states, actions=actions)


def widen(space: Space, own: Space | None, size: int) -> Space:
    """Extend a space that was read off a table by the elements that only a policy knows.

    A table shows only the states and actions that occurred. Indices already in use keep their
    meaning, so the episodes need no change.
    """
    if isinstance(space, Range) and space.inferred:
        if own is None or (isinstance(own, Range) and own.start == space.start):
            return Range(max(space.n, size), space.start, inferred=True)
        space = Labels(tuple(_labels(space)))
    if isinstance(space, Labels) and own is not None and own != space:
        new = _match(_labels(own), _labels(space)) < 0
        if not new.all():
            labels = (own.label(int(index)) for index in np.flatnonzero(new))
            return Labels((*space.labels, *labels), space.columns)
    return space


def _positions(what: str, own: Space | None, size: int, space: Space) -> Ints | None:
    """Where each of the policy's elements lies in `space` (−1: nowhere), or None if in place."""
    if own == space or (own is None and size == space.size):
        return None
    if own is None:
        raise InputError(f"the policy has {size:,} {what}, but there are {space.size:,} in {space}")
    if _is_complete(own) and _is_complete(space):
        positions = _match(_labels(own), _labels(space)) if size == space.size else np.array([-1])
        fits = bool((positions >= 0).all())
        if not fits and size == space.size and Range(size) in (own, space):
            return None  # Plain indices stand for any space of their size.
    else:
        positions = _match(_labels(own), _labels(space))
        fits = bool((positions >= 0).any())
    if not fits:
        raise InputError(f"the policy's {what} are {own}, which do not match {space}")
    return positions


def _is_complete(space: Space) -> bool:
    return not (isinstance(space, Labels) or (isinstance(space, Range) and space.inferred))


def _labels(space: Space) -> list[str]:
    return [space.label(index) for index in range(space.size)]


def _match(wanted: list[str], known: list[str]) -> Ints:
    """Find each label, ignoring case where that leaves both sides distinct."""

    def folded(labels: Iterable[str]) -> list[str]:
        return [label.casefold() for label in labels]

    if len(set(folded(wanted))) == len(wanted) and len(set(folded(known))) == len(known):
        wanted, known = folded(wanted), folded(known)
    position = {label: index for index, label in enumerate(known)}
    return np.array([position.get(label, -1) for label in wanted], dtype=np.int64)
