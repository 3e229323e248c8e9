"""Opening an HDF5 file that a stranger may have written. Every HDF5 reader goes through here."""

import itertools
import math
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5i, h5l, h5p, h5z
from numpy.typing import NDArray

from offline_eval.errors import InputError
from offline_eval.files import PathLike

MAX_EXPANSION = 1_100  # gzip cannot do better than 1,032 to 1
MAX_CHUNK_BYTES = 1 << 28
MAX_DEPTH = 32
# In the order in which h5py applies them. For others, HDF5 may look for a plugin to load.
_FILTERS = [h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE, h5z.FILTER_FLETCHER32]
# What h5py raises for a broken file, and Python for content of the wrong form.
_DAMAGE = (OSError, LookupError, ValueError, TypeError, RuntimeError, OverflowError, AttributeError)


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Turn whatever is wrong with the content of a file into an InputError that names it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (*_DAMAGE, zlib.error) as error:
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


def dataset(group: h5py.Group, name: str, *, lazy: bool = False) -> h5py.Dataset:
    """A numeric dataset whose values are all in this file, and safe to read.

    With `lazy` its chunks are not yet looked into, and it must be read with `read_rows`.
    """
    found = group.get(name)
    if not isinstance(found, h5py.Dataset) or found.dtype.kind not in "biuf":
        raise InputError(f"it has no numeric column {name!r}")
    if fault := column_fault(found.id, lazy=lazy):
        raise InputError(f"the column {found.name!r} {fault}")
    return found


def column_fault(column: h5d.DatasetID, *, lazy: bool = False) -> str | None:
    """Why a dataset is not safe to read, or None if it is."""
    options = column.get_create_plist()
    layout = options.get_layout()
    # Before all else, as even asking for the shape of a virtual dataset opens its sources.
    if layout == h5d.VIRTUAL:
        return "is a virtual dataset, made of other files"
    if options.get_external_count():
        return "has external storage, in another file"
    filters = _filters(options)
    if filters != [known for known in _FILTERS if known in filters]:
        return f"needs the filters {filters}; only shuffle, gzip and fletcher32 are read, in turn"
    shape, item_bytes = column.shape, column.get_type().get_size()
    if shape is None:
        return "has no shape"
    declared = math.prod(shape) * item_bytes
    file_bytes = h5i.get_file_id(column).get_filesize()
    expansion = MAX_EXPANSION if h5z.FILTER_DEFLATE in filters else 1
    absurd = f"declares {declared:,} bytes, more than the file holds for it"
    if max(declared, *shape, 0) > expansion * file_bytes:
        return absurd
    if layout != h5d.CHUNKED:
        return None if declared <= column.get_storage_size() <= file_bytes else absurd
    chunk = options.get_chunk()
    if (chunk_bytes := math.prod(chunk) * item_bytes) > MAX_CHUNK_BYTES:
        return f"has chunks of {chunk_bytes:,} bytes, above the limit of {MAX_CHUNK_BYTES:,}"
    grid = [range(0, size, side) for size, side in zip(shape, chunk, strict=True)]
    needed = math.prod(map(len, grid))
    if needed > file_bytes or column.get_num_chunks() < needed:
        return "has chunks that were never written"
    if not needed * chunk_bytes / expansion <= column.get_storage_size() <= file_bytes:
        return absurd
    if filters and needed and not (lazy and h5z.FILTER_DEFLATE in filters):
        for corner in itertools.product(*grid):
            _unpack(column, corner, filters, chunk_bytes)
    return None


def read_rows(column: h5py.Dataset, rows: slice) -> NDArray[Any]:
    """A run of a flat column, each chunk checked as it is unpacked."""
    options = column.id.get_create_plist()
    filters = _filters(options)
    if h5z.FILTER_DEFLATE not in filters:
        return np.asarray(column[rows])
    (side,), dtype = options.get_chunk(), column.dtype
    start, stop, _ = rows.indices(len(column))
    corners = range(start - start % side, stop, side)
    raw = np.empty((len(corners), side, dtype.itemsize), dtype=np.uint8)
    for block, corner in zip(raw, corners, strict=True):
        content = np.frombuffer(_unpack(column.id, (corner,), filters, block.size), np.uint8)
        if h5z.FILTER_SHUFFLE in filters:
            for byte, plane in enumerate(content.reshape(-1, side)):
                block[:, byte] = plane
        else:
            block[...] = content.reshape(block.shape)
    return np.frombuffer(raw, dtype)[start % side :][: stop - start]


def _filters(options: h5p.PropDCID) -> list[int]:
    return [options.get_filter(index)[0] for index in range(options.get_nfilters())]


def _unpack(column: h5d.DatasetID, corner: tuple[int, ...], filters: list[int], size: int) -> bytes:
    """A chunk, still shuffled. HDF5 would read past the end of one that unpacks too short."""
    skipped, content = column.read_direct_chunk(corner)
    whole = not skipped
    if h5z.FILTER_DEFLATE in filters:
        inflater = (
            zlib.decompressobj()
        )  # It verifies gzip's own checksum, and ignores what follows.
        content = inflater.decompress(content, size + 1)
        whole &= inflater.eof
    elif h5z.FILTER_FLETCHER32 in filters:
        content = content[:-4]
    if not whole or len(content) != size:
        raise ValueError(
            f"a chunk of {h5i.get_name(column).decode()!r} does not hold {size:,} bytes"
        )
    return bytes(content)
