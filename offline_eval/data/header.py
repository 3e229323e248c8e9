"""A log's metadata as JSON values: the attributes of a file, and the header of a journal."""

import math
from collections.abc import Callable
from typing import Any

from offline_eval.arrays import Floats
from offline_eval.data.metadata import Metadata, Source
from offline_eval.errors import InputError
from offline_eval.tabular.policy import TabularPolicy
from offline_eval.tabular.spaces import space_from_description

FORMAT = "offline-eval"
VERSION = 1


def check_version(version: int) -> None:
    """Refuse what a later release wrote."""
    if version > VERSION:
        raise InputError(
            f"it has format version {version}, and this release reads up to {VERSION}: "
            "upgrade offline-eval"
        )


def to_fields(metadata: Metadata) -> dict[str, Any]:
    """All of the metadata but the behavior tables, of which only the shapes are given."""
    bounds = metadata.reward_range
    return {
        "state_space": metadata.states.describe(),
        "action_space": metadata.actions.describe(),
        "horizon": metadata.horizon,
        "reward_range": bounds and [None if math.isinf(end) else end for end in bounds],
        "env_id": metadata.env_id,
        "env_spec": metadata.env_spec,
        "notes": str(metadata.notes),
        "sources": [
            {
                "name": source.name,
                "logged_probs": source.logged_probs,
                "policy_shape": None if source.policy is None else source.policy.probs.shape,
            }
            for source in metadata.sources
        ],
    }


def from_fields(field: Callable[[str], Any], table: Callable[[int], Floats]) -> Metadata:
    """Undo `to_fields`, given each field by name and each behavior table by its source."""

    def source(index: int, entry: dict[str, Any]) -> Source:
        shape = entry["policy_shape"]
        policy = None if shape is None else TabularPolicy(table(index).reshape(shape))
        return Source(str(entry["name"]), policy, bool(entry["logged_probs"]))

    bounds = field("reward_range")
    if bounds is not None:
        low, high = bounds
        bounds = (-math.inf if low is None else low, math.inf if high is None else high)
    return Metadata(
        states=space_from_description(field("state_space")),
        actions=space_from_description(field("action_space")),
        horizon=field("horizon"),
        reward_range=bounds,
        env_id=str(field("env_id")),
        env_spec=str(field("env_spec")),
        notes=str(field("notes")),
        sources=tuple(source(*entry) for entry in enumerate(field("sources"))),
    )
