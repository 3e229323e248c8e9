"""Saved policies."""

from typing import Literal

import numpy as np

from offline_eval.errors import InputError
from offline_eval.files import PathLike, replacing
from offline_eval.tabular.policy import TabularPolicy
from offline_eval.tabular.spaces import SpaceLike, as_space

PolicyKind = Literal["probs", "q", "logits", "actions"]


def load_policy(
    source: PathLike,
    *,
    kind: PolicyKind | None = None,
    states: SpaceLike | None = None,
    actions: SpaceLike | None = None,
) -> TabularPolicy:
    """Read a policy. `states` and `actions` are the spaces that it is for."""
    table = np.load(source)
    if not isinstance(table, np.ndarray):
        with table as archive:
            table = archive[archive.files[0]]
    if kind == "actions":
        if actions is None:
            raise InputError("a table of actions needs actions=")
        return TabularPolicy.from_actions(table, as_space(actions).size)
    if kind == "q":
        return TabularPolicy.greedy(table)
    return TabularPolicy.softmax(table) if kind == "logits" else TabularPolicy(table)


def save_policy(policy: TabularPolicy, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a policy in the format that the path's suffix names."""
    with replacing(path, overwrite=overwrite) as stream:
        if str(path).endswith(".npz"):
            np.savez_compressed(stream, probs=policy.probs)
        else:
            np.save(stream, policy.probs)
