"""Opening an HDF5 file that a stranger may have written. Every HDF5 reader goes through here."""

import math
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

import h5py
from h5py import h5d, h5l, h5z

from offline_eval.errors import InputError
from offline_eval.files import PathLike

MAX_EXPANSION = 1_100  # gzip cannot do better than 1,032 to 1
MAX_CHUNK_BYTES = 1 << 28
MAX_DEPTH = 32
# For any other filter, HDF5 would look for a plugin to load.
_FILTERS = {h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32, h5z.FILTER_LZF}
# What h5py raises for a broken file, and Python for content of the wrong form.
_DAMAGE = (OSError, LookupError, ValueError, TypeError, RuntimeError, OverflowError, AttributeError)


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Turn whatever is wrong with the content of a file into an InputError that names it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged: {error}") from error


@contextmanager
def open_hdf5(path: PathLike, *, checked: bool = False) -> Iterator[h5py.File]:
    """Open a file for `reading`. Unless it was `checked` before, one with links is refused."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise InputError(f"{path} is not a file")
    open(path, "rb").close()  # A lack of permission is no damage.
    if not h5py.is_hdf5(path):
        raise InputError(f"{path} is not an HDF5 file")
    with reading(path), h5py.File(path, "r") as file:
        if not checked:
            check_links(file)
        yield file


def check_links(file: h5py.File) -> None:
    """Refuse soft and external links, which can lead a reader to other files."""

    def fault(name: bytes, link: h5l.LinkInfo) -> str | None:
        if link.type != h5l.TYPE_HARD:
            return f"{name.decode(errors='replace')!r} is a soft or external link"
        if name.count(b"/") >= MAX_DEPTH:
            return f"its groups are nested more than {MAX_DEPTH} deep"
        return None

    if found := file.id.links.visit(fault, info=True):
        raise InputError(f"{found}, which is not safe to follow")


def dataset(group: h5py.Group, name: str) -> h5py.Dataset:
    """A numeric dataset whose values are all in this file, and safe to read."""
    found = group.get(name)
    if not isinstance(found, h5py.Dataset) or found.dtype.kind not in "biuf":
        raise InputError(f"it has no numeric column {name!r}")
    if fault := column_fault(found.id):
        raise InputError(f"the column {found.name!r} {fault}")
    return found


def column_fault(column: h5d.DatasetID) -> str | None:
    """Why a dataset is not safe to read, or None if it is."""
    options = column.get_create_plist()
    layout = options.get_layout()
    # Before all else, as even asking for the shape of a virtual dataset opens its sources.
    if layout == h5d.VIRTUAL:
        return "is a virtual dataset, made of other files"
    if options.get_external_count():
        return "has external storage, in another file"
    filters = [options.get_filter(index)[0] for index in range(options.get_nfilters())]
    if len(_FILTERS.intersection(filters)) < len(filters):
        return f"needs the filters {filters}; only gzip, lzf, shuffle and fletcher32 are read, once"
    shape, item_bytes = column.shape, column.get_type().get_size()
    if shape is None:
        return "has no shape"
    declared = math.prod(shape) * item_bytes
    file_bytes = h5py.h5i.get_file_id(column).get_filesize()
    expansion = MAX_EXPANSION if filters else 1
    absurd = f"declares {declared:,} bytes, more than the file holds for it"
    if max(declared, *shape, 0) > expansion * file_bytes:
        return absurd
    if layout == h5d.CHUNKED:
        chunk = options.get_chunk()
        if (chunk_bytes := math.prod(chunk) * item_bytes) > MAX_CHUNK_BYTES:
            return f"has chunks of {chunk_bytes:,} bytes, above the limit of {MAX_CHUNK_BYTES:,}"
        needed = math.prod(-(-size // side) for size, side in zip(shape, chunk, strict=True))
        if needed > file_bytes or column.get_num_chunks() < needed:
            return "has chunks that were never written"
    return None if declared / expansion <= column.get_storage_size() <= file_bytes else absurd
