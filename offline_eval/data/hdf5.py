"""The HDF5 file of a log, as docs/file-format.md specifies it."""

from __future__ import annotations

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from offline_eval.arrays import Ints
from offline_eval.data import safe_hdf5
from offline_eval.data.checks import check_episodes, check_lengths, index_dtype
from offline_eval.data.episodes import UNKNOWN, Episodes, count_endings, cut_points, probs_or_nan
from offline_eval.data.metadata import Metadata, Source
from offline_eval.data.parts import PART_STEPS, Part
from offline_eval.errors import InputError
from offline_eval.files import PathLike, replacing
from offline_eval.tabular.policy import TabularPolicy
from offline_eval.tabular.spaces import space_from_description

FORMAT = "offline-eval"
VERSION = 1
_CHUNK = 1 << 16
_STEP_COLUMNS = ("states", "actions", "rewards", "action_probs")
_EPISODE_COLUMNS = ("lengths", "terminated", "final_states", "sources")


@dataclass(frozen=True, eq=False)
class FilePart:
    """A run of episodes in a file, read when needed."""

    path: Path
    log_id: str
    metadata: Metadata
    episodes: slice
    steps: slice
    endings: Ints

    def read(self, with_probs: bool = True) -> Episodes:
        with safe_hdf5.open_hdf5(self.path) as file:
            if file.attrs.get("id") != self.log_id:
                raise InputError("the file was replaced after it was loaded; load it again")
            columns = {
                name: safe_hdf5.dataset(file, _place(name))[
                    self.steps if name in _STEP_COLUMNS else self.episodes
                ]
                for name in _column_names(self.metadata, with_probs)
            }
            return check_episodes(self.metadata, **columns, first=self.episodes.start)


def write(path: PathLike, metadata: Metadata, parts: Sequence[Part], *, overwrite: bool) -> None:
    """Write a log, a part at a time. `path` appears only once it is whole."""
    endings = [part.endings.sum(axis=1) for part in parts]
    n_episodes = sum(int(own.sum()) for own in endings)
    n_steps = sum(int(own @ np.arange(len(own))) for own in endings)
    last_state = metadata.states.size - 1
    with replacing(path, overwrite=overwrite) as stream, h5py.File(stream, "w") as file:
        rewards = (_reward_dtype(part.read(with_probs=False).rewards) for part in parts)
        dtypes = {
            "states": index_dtype(0, last_state),
            "actions": index_dtype(0, metadata.actions.size - 1),
            "rewards": np.result_type(np.int8, *set(rewards)),
            "action_probs": np.dtype(np.float64),
            "lengths": index_dtype(1, max(map(len, endings), default=1) - 1),
            "terminated": np.dtype(np.uint8),
            "final_states": index_dtype(UNKNOWN, last_state),
            "sources": index_dtype(0, len(metadata.sources) - 1),
        }
        _write_metadata(file, metadata)
        columns = {
            name: _create(
                file,
                _place(name),
                (n_steps if name in _STEP_COLUMNS else n_episodes,),
                dtypes[name],
            )
            for name in _column_names(metadata)
        }
        filled = dict.fromkeys(columns, 0)
        for part in parts:
            block = part.read()
            for name, column in columns.items():
                values = probs_or_nan(block) if name == "action_probs" else getattr(block, name)
                column[filled[name] : filled[name] + len(values)] = values.astype(column.dtype)
                filled[name] += len(values)


def read(path: PathLike) -> tuple[Metadata, list[Part]]:
    """Check a file and cut it into parts. Only the episodes' lengths and end flags are read."""
    with safe_hdf5.open_hdf5(path) as file:
        metadata = _read_metadata(file)
        columns = {name: safe_hdf5.dataset(file, _place(name)) for name in _column_names(metadata)}
        lengths, terminated = columns["lengths"], columns["terminated"]
        bare = replace(metadata, sources=tuple(replace(s, policy=None) for s in metadata.sources))
        where = Path(path).absolute(), file.attrs["id"], bare
        for name in _EPISODE_COLUMNS:
            _check_shape(name, columns[name], lengths.size)
        parts: list[Part] = []
        n_steps = 0
        for first in range(0, lengths.size, PART_STEPS):
            sizes = check_lengths(metadata, lengths[first : first + PART_STEPS], first)
            ended = terminated[first : first + PART_STEPS] != 0
            offsets = np.concatenate(([0], sizes.cumsum()))
            if n_steps + offsets[-1] > columns["states"].size:
                _check_shape("states", columns["states"], n_steps + int(offsets[-1]))
            for low, high in pairwise(cut_points(offsets, PART_STEPS)):
                episodes = slice(first + low, first + high)
                steps = slice(n_steps + int(offsets[low]), n_steps + int(offsets[high]))
                endings = count_endings(sizes[low:high], ended[low:high])
                parts.append(FilePart(*where, episodes, steps, endings))
            n_steps += int(offsets[-1])
        for name in columns.keys() & _STEP_COLUMNS:
            _check_shape(name, columns[name], n_steps)
        return metadata, parts


def _place(name: str) -> str:
    return f"steps/{name}" if name in _STEP_COLUMNS else f"episodes/{name}"


def _column_names(metadata: Metadata, with_probs: bool = True) -> list[str]:
    stored = with_probs and any(source.logged_probs for source in metadata.sources)
    return [name for name in _STEP_COLUMNS + _EPISODE_COLUMNS if stored or name != "action_probs"]


def _check_shape(name: str, column: h5py.Dataset, size: int) -> None:
    if column.shape != (size,):
        raise InputError(
            f"its columns disagree: {_place(name)} has shape {column.shape}, "
            f"where episodes/lengths calls for ({size},)"
        )


def _create(file: h5py.File, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    if 0 in shape:
        return file.create_dataset(name, shape, dtype)
    return file.create_dataset(
        name,
        shape,
        dtype,
        chunks=(min(shape[0], _CHUNK),) if len(shape) == 1 else True,
        shuffle=dtype.itemsize > 1,
        compression="gzip",
        compression_opts=4,
        fletcher32=True,
    )


def _reward_dtype(rewards: NDArray[Any]) -> np.dtype[Any]:
    """The narrowest dtype that holds these rewards without loss."""
    with np.errstate(over="ignore", invalid="ignore"):
        for dtype in (np.int8, np.int16, np.float32):
            if (rewards.astype(dtype) == rewards).all():
                return np.dtype(dtype)
    return np.dtype(np.float64)


def _write_metadata(file: h5py.File, metadata: Metadata) -> None:
    file.attrs.update(format=FORMAT, version=VERSION, id=uuid.uuid4().hex)
    file.attrs.update(env_id=metadata.env_id, env_spec=metadata.env_spec, notes=metadata.notes)
    file.attrs["state_space"] = json.dumps(metadata.states.describe())
    file.attrs["action_space"] = json.dumps(metadata.actions.describe())
    if metadata.horizon is not None:
        file.attrs["horizon"] = metadata.horizon
    if metadata.reward_range is not None:
        file.attrs["reward_range"] = metadata.reward_range
    described = [
        {"name": s.name, "logged_probs": s.logged_probs, "policy": s.policy is not None}
        for s in metadata.sources
    ]
    file.attrs["sources"] = json.dumps(described)
    for index, source in enumerate(metadata.sources):
        if source.policy is not None:
            probs = source.policy.probs
            _create(file, f"behavior/{index}", probs.shape, probs.dtype)[...] = probs


def _read_metadata(file: h5py.File) -> Metadata:
    attrs = file.attrs
    if str(attrs.get("format")) != FORMAT:
        raise InputError(
            "it is not an offline-eval log; `offline-eval import` reads other tools' datasets"
        )
    if int(attrs["version"]) > VERSION:
        raise InputError(
            f"it has format version {attrs['version']}, and this release reads up to "
            f"{VERSION}: upgrade offline-eval"
        )

    def source(index: int, entry: dict[str, Any]) -> Source:
        table = safe_hdf5.dataset(file, f"behavior/{index}")[...] if entry["policy"] else None
        policy = None if table is None else TabularPolicy(table)
        return Source(str(entry["name"]), policy, bool(entry["logged_probs"]))

    return Metadata(
        states=space_from_description(json.loads(attrs["state_space"])),
        actions=space_from_description(json.loads(attrs["action_space"])),
        horizon=attrs.get("horizon"),
        reward_range=attrs.get("reward_range"),
        env_id=str(attrs["env_id"]),
        env_spec=str(attrs["env_spec"]),
        notes=str(attrs["notes"]),
        sources=tuple(source(*entry) for entry in enumerate(json.loads(attrs["sources"]))),
    )
