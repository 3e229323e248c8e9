"""Opening saved logs."""

import os
from collections.abc import Iterable

from offline_eval.data import hdf5
from offline_eval.data.dataset import Dataset
from offline_eval.errors import InputError
from offline_eval.files import PathLike


def load_dataset(path: PathLike | Iterable[PathLike], *more: PathLike) -> Dataset:
    """Open a log, or several as one. Their steps are read when needed, a part at a time."""
    paths = [path, *more] if isinstance(path, str | os.PathLike) else [*path, *more]
    return Dataset.merge([_load_one(each) for each in paths])


def _load_one(path: PathLike) -> Dataset:
    metadata, parts = hdf5.read(path)
    if not parts:
        raise InputError(f"{path} is empty: it holds no episode")
    return Dataset(metadata, parts)
