"""Files and folders that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastkge.errors import UserError

PARTIAL = ".{name}.{process}.partial"
"""What a killed process may leave behind."""


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a place beside `path` to write a file or a folder, which then takes the place of `path`."""
    partial = path.with_name(PARTIAL.format(name=path.name, process=os.getpid()))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        for written in partial.iterdir() if partial.is_dir() else [partial]:
            with written.open("r+b") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        elif partial.exists():
            partial.unlink()


@contextmanager
def new_folder(path: str | Path) -> Iterator[Path]:
    """`staged` for a folder, which must not hold anything yet."""
    path = Path(path).resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} already exists: choose another folder, or remove it first")
    with staged(path) as partial:
        partial.mkdir()
        yield partial
