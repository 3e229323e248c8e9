"""Writing a file whole or not at all, by one writer, and never over another unless told to."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]
JOURNAL_SUFFIX = ".journal"


def journal_of(path: Path) -> Path:
    """Where a logger keeps the episodes that are not yet in the file `path`."""
    return Path(f"{path}{JOURNAL_SUFFIX}")


def check_writable(path: PathLike, *, overwrite: bool) -> Path:
    """Return `path` resolved, or raise now what writing to it would raise later."""
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not an ordinary file")
    if journal_of(target).exists() and not overwrite:
        raise FileExistsError(
            f"{path} already exists as an unfinished log, {journal_of(target).name}, which "
            "load_dataset reads; choose another name, carry on with a logger's append=True, "
            "or discard it with overwrite=True (--overwrite)"
        )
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
            with suppress(OSError):
                shutil.copymode(target, scratch)  # A private file stays private.
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        # Writing can take minutes, in which another program may have taken the name.
        scratch.replace(check_writable(target, overwrite=overwrite))
    except OSError as error:
        if error.errno and error.filename in (None, str(scratch)):
            error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


class WriterLock:
    """The sole right to write a log. The system takes it back from a process that dies."""

    def __init__(self, path: PathLike) -> None:
        import filelock

        self.path = check_writable(path, overwrite=True)
        name = self.path.with_name(f".{self.path.name}.lock")
        self._lock = filelock.FileLock(name, timeout=0, thread_local=False)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise FileExistsError(
                f"another writer has {path} open; close that one, or give each its own file"
            ) from None
        for target in (self.path, journal_of(self.path)):
            # What a writer was building when it was killed.
            for scratch in target.parent.glob(f".{glob.escape(target.name)}.????????.partial"):
                scratch.unlink()

    def close(self) -> None:
        with suppress(OSError):  # Windows removes it on release, and not before.
            os.unlink(self._lock.lock_file)
        self._lock.release()
