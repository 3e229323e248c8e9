"""Writing a file whole or not at all, and never over another unless told to."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike, *, overwrite: bool) -> Path:
    """Return `path` made absolute, or raise now what writing to it would raise later."""
    target = Path(path).absolute()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not overwrite:
        raise FileExistsError(
            f"{path} already exists; choose another name, or pass overwrite=True (--overwrite)"
        )
    return target


@contextmanager
def replacing(path: PathLike, *, overwrite: bool) -> Iterator[BinaryIO]:
    """Yield a scratch file that takes the place of `path` once it is safely on disk."""
    target = check_writable(path, overwrite=overwrite)
    scratch = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with scratch.open("x+b") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        # Writing can take minutes, in which another program may have taken the name.
        scratch.replace(check_writable(target, overwrite=overwrite))
    finally:
        scratch.unlink(missing_ok=True)
