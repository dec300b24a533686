"""Opens .npy, .npz and safetensors files and checkpoints, without reading their elements."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import struct
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from dtensor.backends.arguments import cast_exactly, require_type
from dtensor.files import AnyPath
from dtensor.storage.safetensors import read_header, stored_type
from expanders.core.emitter import Operand
from layouts import Array, DTensorError, Shape, TensorType
from layouts.errors import did_you_mean
from layouts.types import DType, as_dtype

_MALFORMED = ValueError, KeyError, TypeError, AttributeError, EOFError, RuntimeError, struct.error, zlib.error
_RAW_BYTE = np.dtype("V1")  # how np.save records float8, int4 and their kin, without saying which


class Piece(NamedTuple):
    """A block of an array, at `start`, whose elements lie from `offset` in a file."""

    path: Path
    offset: int
    start: Shape
    shape: Shape
    dtype: DType
    is_fortran: bool = False
    member: str = ""  # of an .npz
    is_unzipped: bool = False  # read whole, and checked against the archive's checksum
    edition: tuple[int, int] = (0, 0)  # of the file, when the offset was read

    def mapped(self) -> Array:
        if _edition(self.path) != self.edition:
            raise DTensorError(f"{self.path} has changed since it was opened", "Open it again.")
        order: Any = "F" if self.is_fortran else "C"
        if self.is_unzipped:
            import zipfile

            with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as file:
                _npy_piece(self.path, file)
                return np.ndarray(self.shape, self.dtype, file.read(), order=order)
        return np.memmap(self.path, self.dtype, "r", self.offset, self.shape, order)


def _edition(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@dataclasses.dataclass(repr=False)
class FileArray(Operand):
    """An array in files. Pass it to `dt.shard` or to a run, and each device reads only its own part."""

    type: TensorType
    pieces: list[Piece]

    def as_input(self, name: str, wanted: TensorType) -> FileArray:
        """The array for an input. It is cast as it is read, if that changes no element."""
        if self.shape != wanted.shape:
            require_type(self, name, wanted)
        fits_raw = wanted.dtype.kind == "V" and wanted.dtype.itemsize == 1
        pieces = [x._replace(dtype=wanted.dtype) if fits_raw and x.dtype == _RAW_BYTE else x for x in self.pieces]
        return FileArray(wanted, pieces)

    def __getitem__(self, block: tuple[slice, ...]) -> Array:
        """Read a block, given as one plain slice for each dimension."""
        wanted = [range(size)[part] for part, size in zip(block, self.shape, strict=True)]
        result = np.empty([len(span) for span in wanted], self.dtype)
        for piece in self.pieces:
            if piece.dtype == _RAW_BYTE:
                raise DTensorError(
                    f"{piece.path} holds raw bytes, which cannot be read as {self.dtype}",
                    "Pass it to an input of the narrow type that was saved, or save it as float32 or int8.",
                )
            bounds = zip(wanted, piece.start, piece.shape, strict=True)
            common = [range(max(span.start, first), min(span.stop, first + size)) for span, first, size in bounds]
            if all(common):
                with _reading(piece.path):
                    part = cast_exactly(piece.mapped()[_within(common, piece.start)], self.dtype)
                require_type(part, f"in {piece.path}", self.type.with_shape(part.shape))
                result[_within(common, tuple(span.start for span in wanted))] = part
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        checked = FileArray(self.type, [piece._replace(is_unzipped=bool(piece.member)) for piece in self.pieces])
        return np.asarray(checked[(slice(None),) * self.rank], dtype)

    def __repr__(self) -> str:
        return f"<FileArray {self.type}>"


def _within(spans: list[range], origin: Shape) -> Any:
    return (*(slice(span.start - first, span.stop - first) for span, first in zip(spans, origin, strict=True)), ...)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    import zipfile

    try:
        yield
    except OSError as error:
        raise DTensorError(f"cannot read {error.filename or path}: {error.strerror}", "Check the path.") from None
    except (*_MALFORMED, zipfile.BadZipFile) as error:
        raise DTensorError(f"{path} is damaged, or not of its kind ({error})", "Write it again.") from error


def open_array(path: AnyPath, name: str | None = None) -> FileArray:
    """The array called `name`, or the only one, of those that `open_arrays` finds."""
    arrays = open_arrays(path)
    if name is None and len(arrays) == 1:
        (name,) = arrays
    if name is None or name not in arrays:
        problem = f"holds {len(arrays)} arrays, so one must be named" if name is None else f"has no array {name!r}"
        raise DTensorError(f"{path} {problem}", did_you_mean(name or "", arrays))
    return arrays[name]


def open_arrays(path: AnyPath) -> dict[str, FileArray]:
    """The arrays of a .npy, .npz or .safetensors file, of a folder of those, or of a checkpoint, by name."""
    import zipfile

    path = Path(path).absolute()
    with _reading(path):
        if (path / "manifest.json").is_file():
            return _checkpoint(path)
        if path.is_dir():
            return _folder(path)
        path.stat()
        if path.suffix not in _OPENERS and not zipfile.is_zipfile(path):
            raise DTensorError(f"{path} is not a file of arrays", f"Give one of {', '.join(_OPENERS)}, or a folder.")
        return _OPENERS.get(path.suffix, _npz)(path)


def open_inputs(path: AnyPath, inputs: Mapping[str, TensorType], bound: Collection[str]) -> dict[str, FileArray]:
    """The array for each input, by name. A `bound` one may be absent.

    The others may also be keyed by their position among themselves, where that key names no input.
    """
    stored = open_arrays(path)
    for i, name in enumerate(name for name in inputs if name not in bound):
        keys = [name, *(key for key in (f"arg{i}", f"arr_{i}") if key not in inputs)]
        if (key := next((key for key in keys if key in stored), None)) is None:
            raise DTensorError(
                f"{path} has no array for the input {name}; its arrays of numbers are {list(stored)[:8]}",
                f"Store it as {' or '.join(map(repr, keys))}, with np.savez.",
            )
        stored[name] = stored[key]
    return {name: stored[name].as_input(name, whole) for name, whole in inputs.items() if name in stored}


def _folder(path: Path) -> dict[str, FileArray]:
    arrays: dict[str, FileArray] = {}
    for file in sorted(path.iterdir()):
        for name, array in open_arrays(file).items() if file.suffix in _OPENERS else ():
            if arrays.setdefault(name, array) is not array:
                raise DTensorError(f"{file} and {arrays[name].pieces[0].path} both hold {name!r}", "Open one of them.")
    return arrays


def _single(piece: Piece) -> FileArray:
    dtype = as_dtype("uint8" if piece.dtype == _RAW_BYTE else piece.dtype)
    whole, edition = TensorType(piece.shape, dtype), _edition(piece.path)
    if not piece.is_unzipped and not 0 <= piece.offset <= edition[0] - whole.nbytes:
        raise ValueError("it is cut short")
    return FileArray(whole, [piece._replace(edition=edition)])


def _npy_piece(path: Path, file: IO[bytes], offset: int = 0) -> Piece:
    length = file.read(2 if np.lib.format.read_magic(file) == (1, 0) else 4)
    # NumPy writes this name for float8_e5m2, and cannot read it back.
    header = file.read(int.from_bytes(length, "little")).replace(b"'<f1'", b"'float8_e5m2'")
    shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(io.BytesIO(struct.pack("<I", len(header)) + header))
    dtype = as_dtype("bfloat16") if dtype == np.dtype("V2") else dtype  # which is how np.save records it
    return Piece(path, offset + file.tell(), (0,) * len(shape), shape, dtype, is_fortran)


def _npy(path: Path) -> dict[str, FileArray]:
    with path.open("rb") as file:
        return {path.stem: _single(_npy_piece(path, file))}


def _npz(path: Path) -> dict[str, FileArray]:
    import zipfile

    arrays = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as raw:
        for entry in archive.infolist():
            raw.seek(entry.header_offset + 26)  # a local header ends with the lengths of what follows it
            offset = entry.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4)))
            name = entry.filename.removesuffix(".npy")
            with archive.open(entry) as file:
                piece = _npy_piece(path, file, offset)
            with contextlib.suppress(DTensorError):  # strings and objects, which may lie beside the numbers
                arrays[name] = _single(piece._replace(member=entry.filename, is_unzipped=bool(entry.compress_type)))
    return arrays


def _safetensors(path: Path) -> dict[str, FileArray]:
    entries = read_header(path).items()
    return {name: _single(Piece(path, offset, (0,) * t.rank, t.shape, t.dtype)) for name, (t, offset) in entries}


def _checkpoint(path: Path) -> dict[str, FileArray]:
    from dtensor.storage.manifest import read_manifest

    manifest, arrays = read_manifest(path), {}
    files = {file for tensor in manifest.tensors.values() for file in tensor.files}
    stored = {file: _safetensors(path / manifest.folder / file) for file in files}
    for name, tensor in manifest.tensors.items():
        whole, pieces = TensorType(tensor.shape, tensor.dtype), []
        starts = itertools.product(*map(range, [0] * whole.rank, whole.shape, tensor.block))
        for start, file in zip(starts, tensor.files, strict=True):
            shape = tuple(min(k, n - first) for k, n, first in zip(tensor.block, whole.shape, start, strict=True))
            if stored[file][name].type is not stored_type(whole.with_shape(shape)):
                raise ValueError(f"{file} does not hold the block of {name} that the manifest says")
            pieces.append(stored[file][name].pieces[0]._replace(start=start, shape=shape, dtype=whole.dtype))
        arrays[name] = FileArray(whole, pieces)
    return arrays


_OPENERS = {".npy": _npy, ".npz": _npz, ".safetensors": _safetensors}
