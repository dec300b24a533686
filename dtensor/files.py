"""Reads text files within the size limit, and writes files atomically."""

from __future__ import annotations

import contextlib
import gzip
import io
import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from dtensor.limits import MAX_FILE_BYTES
from layouts import DTensorError

AnyPath = str | os.PathLike[str]
_CHUNK = 1 << 20


def read_text(path: AnyPath) -> str:
    """The text of a plain or gzipped file; "-" is standard input."""
    try:
        if path == "-":
            data = _read_capped(sys.stdin.buffer, "the input")
        else:
            _require_small(os.stat(path).st_size, "the file")
            with open(path, "rb") as file:
                data = _read_capped(file, "the file")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DTensorError(f"the file cannot be read: {reason}", "Check the path.") from None
    if data.startswith(b"\x1f\x8b"):
        try:
            data = _read_capped(gzip.GzipFile(fileobj=io.BytesIO(data)), "the decompressed file")
        except (OSError, EOFError, zlib.error) as error:
            raise DTensorError(f"the gzip file is damaged or cut off ({error})", "Copy it again.") from None
    is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    return data.decode("utf-16" if is_utf16 else "utf-8", errors="replace").removeprefix("\ufeff")


def _read_capped(file: IO[bytes] | gzip.GzipFile, what: str) -> bytes:
    chunks, size = [], 0
    while chunk := file.read(_CHUNK):
        chunks.append(chunk)
        _require_small(size := size + len(chunk), what)
    return b"".join(chunks)


def _require_small(size: int, what: str) -> None:
    if size > MAX_FILE_BYTES:
        raise DTensorError(
            f"{what} is larger than {MAX_FILE_BYTES >> 20:,} MiB", "Pass weights as arguments, not as constants."
        )


def refuse_overwrite(output: AnyPath | None, *inputs: AnyPath | None) -> None:
    for path in inputs:
        if output and path and os.path.isfile(output) and _is_same_file(path, output):
            problem = f"the output would overwrite the input {path}"
            raise DTensorError(problem, "Give another name.", os.fspath(output))


def _is_same_file(read: AnyPath, written: AnyPath) -> bool:
    try:
        return os.path.samestat(os.fstat(sys.stdin.fileno()) if read == "-" else os.stat(read), os.stat(written))
    except (OSError, ValueError):
        return False


def write_text(path: AnyPath, text: str) -> None:
    """Gzipped if the name ends in .gz."""
    data = text.encode(errors="backslashreplace")
    with replacing(path) as file:
        file.write(gzip.compress(data, 6, mtime=0) if os.fspath(path).endswith(".gz") else data)


@contextlib.contextmanager
def replacing(path: AnyPath) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe must stay what it is
            with open(path, "wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".{secrets.token_hex(8)}.draft")
        try:
            with open(draft, "xb") as file:
                yield file
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        problem = f"the file cannot be written: {error.strerror or error}"
        raise DTensorError(problem, "Check the path.", os.fspath(path)) from None
