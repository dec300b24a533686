"""Checkpoints: each device writes its own blocks, and one rename of the manifest makes them all current."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dtensor.backends.engine import Engine
from dtensor.backends.local import LOCAL
from dtensor.files import AnyPath, replacing
from dtensor.ir.trees import Tree
from dtensor.sharded import ShardedArray, shard
from dtensor.storage import safetensors
from dtensor.storage.reading import FileArray, open_arrays
from dtensor.variable import Variable
from expanders.kernels.scalars import widen
from layouts import Array, DTensorError, Layout, Mesh, Shape
from layouts.errors import did_you_mean
from layouts.shards import block_of, valid_part
from layouts.types import DType

_SLAB_BYTES = 1 << 26


def save_checkpoint(path: AnyPath, state: Any) -> None:
    """Save nested dicts, lists and tuples of sharded arrays, variables and plain arrays in the folder `path`.

    Until the save is complete, the checkpoint that was there stays whole. Under mpiexec every rank calls this.
    """
    from dtensor.storage.manifest import Manifest, Tensor

    root, arrays = Path(path).absolute(), {name: _sharded(x) for name, x in _named(state).items()}
    groups: dict[tuple[Engine, Mesh], dict[str, ShardedArray]] = {}
    for name, x in arrays.items():
        groups.setdefault((x.home, x.layout.mesh), {})[name] = x
    leader, tensors = _leader(arrays), {}
    with _writing(root):
        folder = leader.once(lambda: _begin(root))
        try:
            for number, ((home, _), group) in enumerate(groups.items()):
                borders = {name: (x.shape, x.layout) for name, x in group.items()}
                writer = functools.partial(_write_blocks, folder, number, borders)
                write = functools.partial(home.visit, list(group.values()), writer)
                leader.once(write) if home is LOCAL else write()
                for name, x in group.items():
                    files = [_file_name(number, position) for position in _owners(x.shape, x.layout)]
                    block = tuple(max(n, 1) for n in x.layout.local_shape(x.shape))
                    tensors[name] = Tensor(shape=x.shape, dtype=x.dtype.name, block=block, files=files)
            manifest = Manifest(folder=folder.name, tensors={name: tensors[name] for name in arrays})
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                root.rmdir()
            raise
        leader.once(lambda: _commit(folder, manifest.model_dump_json(indent=1)))


def load_checkpoint(path: AnyPath, like: Any, engine: str | None = None) -> Any:
    """Read what `like` names, nested as it is, under any mesh and layouts. Each device reads only its own part.

    A Layout gives a ShardedArray, and so does a ShardedArray, in its own layout. A Variable is assigned to. Anything
    else gives a NumPy array.
    """
    stored, leaves = open_arrays(path), _named(like)
    if missing := next((name for name in leaves if name not in stored), None):
        raise DTensorError(f"{path} has no array {missing!r}", did_you_mean(missing, stored))
    restored = {name: _restored(stored[name], name, x, engine) for name, x in leaves.items()}
    for name, x in leaves.items():
        if isinstance(x, Variable):  # only now that all is read, so that a failure changes none
            x.load(restored[name])
            restored[name] = x
    return Tree.of(like).unflatten(restored.values())


def save_npz(path: Path, arrays: Mapping[str, ShardedArray]) -> None:
    """By way of a checkpoint, so that no process holds a whole array. Types that NumPy lacks are widened."""
    leader = _leader(arrays)
    staging = leader.once(lambda: path.with_name(f".{path.name}.{os.urandom(8).hex()}"))
    try:
        save_checkpoint(staging, arrays)
        leader.once(lambda: _pack(staging, path))
    finally:
        if leader.is_leader:
            shutil.rmtree(staging, ignore_errors=True)


def npy_dtype(dtype: DType) -> DType:
    """`dtype`, or if an .npy file has no name for it, a wider one that holds the same values."""
    return widen(np.zeros((), dtype)).dtype if dtype.isbuiltin == 2 else dtype


def _pack(checkpoint: Path, path: Path) -> None:
    import zipfile

    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, x in open_arrays(checkpoint).items():
            dtype = npy_dtype(x.dtype)
            rows = max(_SLAB_BYTES * x.shape[0] // max(x.type.nbytes, 1), 1) if x.rank else 1
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                header = {"descr": dtype.str, "fortran_order": False, "shape": x.shape}
                np.lib.format.write_array_header_1_0(file, header)
                for start in range(0, x.shape[0] if x.rank else 1, rows):
                    slab = (slice(start, start + rows), *[slice(None)] * x.rank)[: x.rank]
                    file.write(x[slab].astype(dtype, copy=False).tobytes())


def _named(state: Any) -> dict[str, Any]:
    tree = Tree.of(state)
    names = [name or "value" for name in tree.paths()]
    if len({*names, safetensors.METADATA}) <= len(names):
        raise DTensorError("two arrays would have one name in the checkpoint", "Keep dots out of the keys.")
    return dict(zip(names, tree.flatten(state), strict=True))


def _sharded(x: Any) -> ShardedArray:
    if isinstance(x, Variable):
        x = x.contents if isinstance(x.contents, ShardedArray) else x.numpy()
    if isinstance(x, ShardedArray):
        return x.to(x.layout.reduced()) if x.layout.partial else x
    return shard(x, Layout.whole(Mesh({"device": 1}), np.ndim(x)), "local")


def _restored(stored: FileArray, name: str, like: Any, engine: str | None) -> Any:
    if isinstance(like, Variable):
        engine = engine or (like.contents.engine if isinstance(like.contents, ShardedArray) else None)
        checked = stored.as_input(name, like.type)
        return shard(checked, like.layout, engine) if like.layout else np.asarray(checked)
    if isinstance(like, Layout):
        return shard(stored, like, engine)
    if isinstance(like, ShardedArray):
        return shard(stored.as_input(name, like.type), like.layout, engine or like.engine)
    return np.asarray(stored)


def _leader(arrays: Mapping[str, ShardedArray]) -> Engine:
    """The engine that knows which copies of the script are taking part."""
    return next((x.home for x in arrays.values() if x.home is not LOCAL), LOCAL)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DTensorError(f"cannot write {path}: {error.strerror}", "Check the path, and the disk.") from None


def _file_name(group: int, position: int) -> str:
    return f"{group}-{position}.safetensors"


def _owners(shape: Shape, layout: Layout) -> list[int]:
    """The position of one device for each block that has elements, in row-major order of the blocks."""
    positions = layout.mesh.groups(layout.axes)[0].tolist()
    return [p for p in positions if all(part.stop > part.start for part in block_of(layout, shape, p))]


def _write_blocks(
    folder: Path, group: int, borders: Mapping[str, tuple[Shape, Layout]], held: Sequence[Mapping[int, Array]]
) -> None:
    files: dict[int, dict[str, Array]] = {}
    for (name, (shape, layout)), shards in zip(borders.items(), held, strict=True):
        for position in shards.keys() & _owners(shape, layout):
            files.setdefault(position, {})[name] = valid_part(shards[position], block_of(layout, shape, position))
    for position, arrays in files.items():
        safetensors.write(folder / _file_name(group, position), arrays)


def _begin(root: Path) -> Path:
    if (root / "manifest.json").exists() and b"dtensor-checkpoint" not in (root / "manifest.json").read_bytes():
        raise DTensorError(f"{root} has a manifest.json that is not a checkpoint's", "Save to another folder.")
    folder = root / f"shards-{os.urandom(8).hex()}"
    folder.mkdir(parents=True)
    return folder


def _commit(folder: Path, manifest: str) -> None:
    """Make `folder` current, then remove earlier ones, and what any killed save left."""
    from dtensor.storage.manifest import GENERATION, MANIFEST

    with (folder / MANIFEST).open("w", encoding="utf-8") as file:
        file.write(manifest)
        file.flush()
        os.fsync(file.fileno())
    _sync(folder)
    (folder / MANIFEST).replace(folder.parent / MANIFEST)
    _sync(folder.parent)
    for other in folder.parent.iterdir():
        if other != folder and re.fullmatch(GENERATION, other.name):
            shutil.rmtree(other, ignore_errors=True)


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every system can sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
