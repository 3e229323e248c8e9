"""Matching a policy's rows and columns to the spaces of a log or a model."""

from collections.abc import Sequence

import numpy as np

from offline_eval.arrays import Bools, Floats, Ints
from offline_eval.errors import InputError
from offline_eval.tabular.labels import (
    infer_space,
    is_inferred,
    is_whole,
    labels_of,
    locate,
    misspelling,
    spelt_for,
)
from offline_eval.tabular.policy import TabularPolicy
from offline_eval.tabular.spaces import Labels, Range, Space


class OpenEndedPolicy(TabularPolicy):
    """A policy that takes its first action at every state that it does not name.

    An agent that keeps Q-values in a dictionary does so: it takes the argmax of a row of zeros.
    """


def align(policy: TabularPolicy, states: Space, actions: Space) -> TabularPolicy:
    """Return `policy` numbered as these spaces are.

    A policy that knows its own spaces is matched by label, and the states that it does not name
    are left undefined. A bare table must have the right shape.
    """
    probs = policy.probs
    rows = _positions("state", policy.states, probs.swapaxes(-1, -2), states)
    columns = _positions("action", policy.actions, probs, actions)
    is_open = isinstance(policy, OpenEndedPolicy)
    if rows is None and columns is None and not is_open:
        return policy.with_spaces(states, actions)
    if rows is not None:
        probs = np.zeros((*probs.shape[:-2], states.size, policy.n_actions))
        probs[..., rows[rows >= 0], :] = policy.probs[..., rows >= 0, :]
    if is_open:
        probs = np.where(probs.any(axis=-1, keepdims=True), probs, np.arange(policy.n_actions) == 0)
    if columns is not None:
        narrow, probs = probs, np.zeros((*probs.shape[:-1], actions.size))
        probs[..., columns[columns >= 0]] = narrow[..., columns >= 0]
    return TabularPolicy(probs, states=states, actions=actions)


def screened(policy: TabularPolicy, states: Space, actions: Space) -> TabularPolicy:
    """`policy` without what must not `widen` a log's spaces.

    A misspelt action is an error. A row whose state and action are both foreign to the log,
    such as a header that was read as a row, is left out.
    """
    rows, columns = policy.states, policy.actions
    if columns is None or columns == actions or _goes_by_position(columns, actions):
        return policy
    foreign = locate(columns, actions) < 0
    if not foreign.any():
        return policy
    taken = np.asarray(policy.probs.reshape(-1, *policy.probs.shape[-2:]).any(axis=0))
    idle = np.zeros(policy.n_states, dtype=bool)
    if rows is not None and is_inferred(states) and not _goes_by_position(rows, states):
        unshown = locate(rows, states) < 0
        if taken[~unshown].any() and not isinstance(policy, OpenEndedPolicy):
            idle = unshown & taken[:, foreign & ~taken[~unshown].any(axis=0)].any(axis=1)
    used = taken[~idle].any(axis=0)
    if isinstance(actions, Labels) and is_inferred(actions):
        new = [columns.label(index) for index in np.flatnonzero(foreign & used).tolist()]
        if typo := misspelling(new, actions.labels):
            raise InputError(
                f"the policy takes the action {typo[0]!r}, which is nowhere in the log. Did you "
                f"mean {typo[1]!r}? If it is another action, list it when importing the table "
                "(--action-space)"
            )
    if rows is None or not idle.any():
        return policy
    rows, kept_rows = _narrowed(rows, ~idle)
    columns, kept_columns = _narrowed(columns, used | ~foreign)
    probs = (policy.probs * ~idle[:, None])[..., kept_rows, :][..., kept_columns]
    return TabularPolicy(probs, states=rows, actions=columns)


def _narrowed(space: Space, wanted: Bools) -> tuple[Space, Ints]:
    """The least space of this kind that has the wanted elements, and their old positions."""
    kept = np.flatnonzero(wanted)
    if isinstance(space, Labels):
        return Labels(tuple(space.labels[index] for index in kept), space.columns), kept
    if isinstance(space, Range):
        space = Range(int(kept[-1]) + 1, space.start, space.inferred)
    return space, np.arange(space.size)


def widen(space: Space, own: Space | None, size: int) -> Space:
    """Extend a space that was read off a table by the elements that only a policy knows.

    A table shows only the states and actions that occurred. Indices already in use keep their
    meaning, so the episodes need no change.
    """
    if own == space or not is_inferred(space):
        return space
    if own is None or _goes_by_position(own, space):
        if isinstance(space, Range) and space.start == 0:
            return Range(max(space.n, size), inferred=True)
        return space
    if isinstance(space, Range):
        last = space.label(space.n - 1)
        extent = infer_space([*labels_of(own), last], ("label",))[0]
        if isinstance(extent, Range):
            return Range(extent.n - space.start, space.start, inferred=True)
    new = _new_labels(own, space)
    return space if len(new) == own.size else _extended(space, new)


def common_space(spaces: Sequence[Space], *, must_overlap: bool) -> Space | None:
    """One space for several logs, some of them read off tables. None where there is none."""
    declared = [space for space in spaces if not is_inferred(space)]
    if declared:
        fits = (_holds(declared[0], space) for space in spaces if is_inferred(space))
        return declared[0] if len(set(declared)) == 1 and all(fits) else None
    common = spaces[0]
    for space in dict.fromkeys(spaces[1:]):
        if isinstance(common, Range) and isinstance(space, Range):
            start = min(common.start, space.start)
            stop = max(common.start + common.n, space.start + space.n)
            common = Range(stop - start, start, inferred=True)
        else:
            common = _extended(common, _new_labels(space, common))
    is_disjoint = isinstance(common, Labels) and common.size == sum(each.size for each in spaces)
    return None if must_overlap and is_disjoint else common


def _new_labels(own: Space, space: Space) -> list[str]:
    spelt = spelt_for(own, space)
    return [spelt[index] for index in np.flatnonzero(locate(own, space) < 0).tolist()]


def _extended(space: Space, new: list[str]) -> Space:
    columns = space.columns if isinstance(space, Labels) else ("label",)
    return Labels((*labels_of(space), *new), columns) if new else space


def _holds(space: Space, other: Space) -> bool:
    """Whether `space` has every element of `other` that is known to occur."""
    found = locate(other, space) >= 0
    return bool(found[-1] if isinstance(other, Range) and other.inferred else found.all())


def _goes_by_position(own: Space, space: Space) -> bool:
    """Whether the policy's elements are plain indices, or names listed for numbered elements."""
    if is_inferred(own):
        return False
    if isinstance(own, Labels):
        return isinstance(space, Range) and not any(map(is_whole, own.labels))
    if isinstance(space, Labels):
        return own == Range(space.size) and not any(map(is_whole, space.labels))
    if is_inferred(space) or own.size != space.size:
        return own == Range(own.size) and is_inferred(space)
    return Range(own.size) in (own, space) and not (locate(own, space) >= 0).all()


def _positions(what: str, own: Space | None, table: Floats, space: Space) -> Ints | None:
    """Where each element of the table's last axis lies in `space` (−1: nowhere); None: in place."""
    if own == space:
        return None
    if own is None or _goes_by_position(own, space):
        _check_bare(what, table, space)
        return None
    found = locate(own, space)
    complete = not (is_inferred(own) or isinstance(own, Labels))
    if (found < 0).all() or (complete and not _holds(own, space)):
        raise InputError(f"the policy's {what}s are {own}, which do not match {space}")
    # A table shows only some states, so a policy may well know others.
    if what == "action" or not is_inferred(space) or _counts_from_one(space):
        stray: Bools = (found < 0) & table.any(axis=tuple(range(table.ndim - 1)))
        if stray.any():
            verb = "takes" if what == "action" else "names"
            raise InputError(
                f"the policy {verb} the {what} {own.label(int(stray.argmax()))!r}, "
                f"which is not in {space}{_numbering_hint(what, space, own.size)}"
            )
    return found


def _check_bare(what: str, table: Floats, space: Space) -> None:
    size = table.shape[-1]
    in_our_order = isinstance(space, Labels) and is_inferred(space)
    if in_our_order and not (size == space.size and (table == table[..., :1]).all()):
        raise InputError(
            f"the log's {what}s are {space}, and the policy does not say which of them each of its "
            f"{size:,} {what}s is. Name them in the policy (a CSV or JSON file with labels, or "
            f"TabularPolicy(probs, {what}s=[…])), or list them in order when importing the table "
            f"(--{what}-space)"
        )
    if size != space.size:
        raise InputError(
            f"the policy has {size:,} {what}s, but there are {space.size:,} in {space}"
            + _numbering_hint(what, space, size)
        )


def _counts_from_one(space: Space) -> bool:
    return isinstance(space, Range) and space.inferred and space.start == 1


def _numbering_hint(what: str, space: Space, size: int) -> str:
    if not (_counts_from_one(space) or space == Range(size + 1, inferred=True)):
        return ""
    return (
        f". The table does not show whether its {what}s count from 0 or from 1: import it with "
        f"--{what}-space 0..{size - 1} or --{what}-space 1..{size} ({what}_space= in Python)"
    )
