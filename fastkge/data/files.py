"""Files to read, on disk or inside an archive, compressed or not."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from fastkge.errors import UserError

MAX_ROW = 1 << 20  # characters; also the size of a block of text

_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True)
class File:
    path: PurePath  # as messages show it; an archive counts as a folder
    open_raw: Callable[[], Any]

    @staticmethod
    def at(path: Path) -> "File":
        return File(path, partial(path.open, "rb"))

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        """The file's name in lower case, without `.gz` or the like."""
        return (self.path.stem if self.path.suffix.lower() in _DECOMPRESSORS else self.path.name).lower()

    @property
    def suffix(self) -> str:
        return PurePath(self.name).suffix

    @contextmanager
    def open(self) -> Iterator[Any]:
        """A binary stream of the decompressed contents."""
        decompress = _DECOMPRESSORS.get(self.path.suffix.lower())
        with _reading(self.path), self.open_raw() as raw:
            yield decompress(raw) if decompress else raw


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_ARCHIVES)


@contextmanager
def files_in(path: Path) -> Iterator[list[File]]:
    """The visible files at the top of a folder or archive, or in the one folder that it holds."""
    with ExitStack() as stack:
        with _reading(path):
            if path.is_dir():
                files = [File.at(file) for file in _folder_files(path)]
            elif path.suffix.lower() == ".zip":
                zipped = stack.enter_context(zipfile.ZipFile(path))
                names = [name for name in zipped.namelist() if not name.endswith("/")]
                files = _top_files(path, {name: partial(zipped.open, name) for name in names})
            else:
                tar = stack.enter_context(tarfile.open(path))
                files = _top_files(path, {m.name: partial(tar.extractfile, m) for m in tar if m.isfile()})
        yield files


def _folder_files(folder: Path) -> list[Path]:
    entries = sorted(entry for entry in folder.iterdir() if not _hidden(entry.name))
    if len(entries) == 1 and entries[0].is_dir():
        return _folder_files(entries[0])
    return [entry for entry in entries if not entry.is_dir()]


def _top_files(archive: Path, members: dict[str, Callable[[], Any]]) -> list[File]:
    paths = {name: PurePath(name.lstrip("/")) for name in sorted(members)}
    visible = {name: path for name, path in paths.items() if not any(map(_hidden, path.parts))}
    depth = min((len(path.parts) for path in visible.values()), default=0)
    return [File(archive / path, members[name]) for name, path in visible.items() if len(path.parts) == depth]


def _hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


@contextmanager
def _reading(path: PurePath) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def text_blocks(file: File, encoding: str) -> Iterator[str]:
    """The file's text without its byte-order mark, in blocks of whole lines that each end in LF."""
    try:
        codecs.lookup(encoding)
        "".encode(encoding)  # refuses codecs that are not for text, such as `hex`
    except LookupError:
        raise UserError(f"--encoding {encoding} is not known. Examples: utf-8, utf-16, cp1252.") from None

    def undecodable(line: int) -> UserError:
        return UserError(
            f"{file}, line {line}: this is not {encoding} text (it has an invalid byte or a NUL). Name the "
            f"file's encoding with --encoding, such as utf-16 or cp1252, or save it as UTF-8."
        )

    line = 1
    # Invalid bytes come through as surrogates, so that the message can give their line.
    with file.open() as stream, io.TextIOWrapper(stream, encoding, errors="surrogateescape") as reader:
        while True:
            try:
                text = reader.read(MAX_ROW) + reader.readline(MAX_ROW)
            except UnicodeError as error:
                raise undecodable(line) from error
            if not text:
                return
            text = text.removeprefix("\ufeff").removesuffix("\n")
            if ("\0" in text or not text.isascii()) and (invalid := _NOT_TEXT.search(text)):
                raise undecodable(line + text.count("\n", 0, invalid.start()))
            line += text.count("\n")
            # Only a block's last line can be longer than a block.
            if len(text) - text.rfind("\n") > MAX_ROW:
                raise UserError(f"{file}, line {line}: a row must be shorter than {MAX_ROW:,} characters.")
            line += 1
            yield text + "\n"
