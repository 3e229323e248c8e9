"""Opening an HDF5 file that a stranger may have written. Every HDF5 reader goes through here."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from offline_eval.errors import InputError
from offline_eval.files import PathLike


@contextmanager
def open_hdf5(path: PathLike) -> Iterator[h5py.File]:
    """Open a file for reading. Whatever is wrong with it becomes an InputError that names it."""
    Path(path).open("rb").close()
    if not h5py.is_hdf5(path):
        raise InputError(f"{path} is not an HDF5 file")
    try:
        with h5py.File(path, "r") as file:
            yield file
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def dataset(group: h5py.Group, name: str) -> h5py.Dataset:
    """A numeric dataset that is safe to read."""
    found = group.get(name)
    if not isinstance(found, h5py.Dataset) or found.dtype.kind not in "biuf":
        raise InputError(f"it has no numeric column {name!r}")
    return found
