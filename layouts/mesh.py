"""Device meshes and their axes.

A device has an *id* (its name in the cluster) and a *position* (its row-major index in the mesh).
Programs speak only of positions, so any device order is free.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from layouts.errors import DTensorError, did_you_mean, require_instance
from layouts.types import Array, as_ndarray

if TYPE_CHECKING:
    from layouts.pictures import Picture

MAX_DEVICES = 1 << 20
_RESERVED = ("unsharded", "any", "_", "?")
_AXIS_NAME = re.compile(r"[^\s,+|=:]+")
_SUB_AXIS = re.compile(r"(.+):\((\d{1,9})\)(\d{1,9})")


class Axis:
    """A mesh axis, or the factor of one that has `size` and follows a factor of `before` ("x:(2)4")."""

    __slots__ = ("before", "bit", "is_whole", "mesh", "name", "order", "size", "stride")

    def __init__(self, mesh: Mesh, name: str, before: int, size: int) -> None:
        index = mesh.axis_names.index(name)
        self.mesh, self.name, self.before, self.size = mesh, name, before, size
        self.stride = math.prod(mesh.shape[index:]) // (before * size)
        self.is_whole = size == mesh.shape[index]
        self.bit = 1 << index
        self.order = (index, before, size)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.mesh.sub_axis, (self.name, self.before, self.size)

    def __lt__(self, other: Axis) -> bool:
        return self.order < other.order

    def split(self, major: int) -> tuple[Axis, Axis]:
        """The factor of size `major`, and the rest."""
        part = self.mesh.sub_axis
        return part(self.name, self.before, major), part(self.name, self.before * major, self.size // major)

    def overlaps(self, other: Axis) -> bool:
        """Whether the two cannot be independent coordinates."""
        return self.bit == other.bit and bool(
            other.before % (self.before * self.size) and self.before % (other.before * other.size)
        )

    def __repr__(self) -> str:
        return self.name if self.is_whole else f"{self.name}:({self.before}){self.size}"


Axes = tuple[Axis, ...]


class Mesh:
    """Named axes over devices. `devices` lists ids in row-major order; the default is 0, 1, 2...

    `local_devices` pairs ids with TensorFlow device names, and only affects `to_string`.
    """

    __slots__ = ("_axes", "_devices", "axes", "axis_names", "local_devices", "name", "shape", "size")
    _interned: ClassVar[dict[object, Mesh]] = {}

    name: str
    axis_names: tuple[str, ...]
    shape: tuple[int, ...]
    size: int
    axes: Axes
    local_devices: tuple[tuple[int, str], ...] | None
    _devices: tuple[int, ...] | None
    _axes: dict[tuple[str, int, int], Axis]

    def __new__(
        cls,
        axes: Mapping[str, int],
        devices: Sequence[Any] | Array | None = None,
        name: str = "",
        local_devices: Iterable[tuple[int, str]] | None = None,
    ) -> Mesh:
        sizes = _checked_sizes(axes)
        ids = None if devices is None else _checked_devices(devices, math.prod(sizes.values()))
        local = None if local_devices is None else tuple(local_devices)
        key = (tuple(sizes.items()), ids, name, local)
        if key not in cls._interned:
            self = object.__new__(cls)
            self.name, self.axis_names, self.shape = name, tuple(sizes), tuple(sizes.values())
            self.size, self._devices, self.local_devices, self._axes = math.prod(self.shape), ids, local, {}
            self.axes = tuple(self.sub_axis(axis, 1, size) for axis, size in sizes.items() if size > 1)
            cls._interned[key] = self
        return cls._interned[key]

    @staticmethod
    def from_string(text: str) -> Mesh:
        """Read TensorFlow DTensor's form, "name|x=2,y=4|global ids|local ids|local devices"."""
        from layouts.strings import mesh_from_string

        return mesh_from_string(text)

    def to_string(self) -> str:
        """TensorFlow DTensor's form."""
        from layouts.strings import mesh_to_string

        return mesh_to_string(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mesh, (self.sizes, self._devices, self.name, self.local_devices)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.axis_names, self.shape, strict=True))

    @property
    def devices(self) -> Sequence[int]:
        """The device id at each position."""
        return self._devices or range(self.size)

    def axis(self, name: str | Axis) -> Axis:
        """The axis called `name`, or the sub-axis "name:(before)size"."""
        text, sizes = str(name), self.sizes
        if text in sizes:
            return self.sub_axis(text, 1, sizes[text])
        part = _SUB_AXIS.fullmatch(text)
        if not part or part[1] not in sizes:
            raise DTensorError(f"the mesh {self} has no axis {text!r}", did_you_mean(text, sizes))
        before, size = int(part[2]), int(part[3])
        if not before * size or sizes[part[1]] % (before * size):
            raise DTensorError(
                f"the sub-axis {text} is no factor of {part[1]}={sizes[part[1]]}",
                "In name:(before)size, before times size must divide the axis.",
            )
        return self.sub_axis(part[1], before, size)

    def sub_axis(self, name: str, before: int, size: int) -> Axis:
        key = (name, before, size)
        return self._axes.get(key) or self._axes.setdefault(key, Axis(self, name, before, size))

    def complement(self, axes: Iterable[Axis]) -> Axes:
        """The parts of the mesh that `axes` leave over, in mesh order."""
        taken, rest = sorted(axes), []
        for whole in self.axes:
            reached = 1
            for before, size in [*((a.before, a.size) for a in taken if a.bit == whole.bit), (whole.size, 1)]:
                if before > reached:
                    rest.append(self.sub_axis(whole.name, reached, before // reached))
                reached = before * size
        return tuple(rest)

    def groups(self, axes: Axes) -> Array:
        """Positions, one row for each group of devices that differ only in `axes`, ordered by index."""
        positions = np.zeros(1, np.int64)
        for axis in (*self.complement(axes), *axes):
            positions = (positions[:, None] + np.arange(axis.size) * axis.stride).ravel()
        return positions.reshape(-1, group_size(axes))

    def picture(self) -> Picture:
        """The devices in their grid: to print, or to show in a notebook."""
        from layouts.pictures import mesh_picture

        return mesh_picture(self)

    def _repr_html_(self) -> str:
        return self.picture()._repr_html_()

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in self.sizes.items())

    def __repr__(self) -> str:
        devices = f", devices={list(self._devices)}" if self._devices else ""
        return f"Mesh({self.sizes}{devices}{f', name={self.name!r}' if self.name else ''})"


def require_mesh(given: object) -> None:
    require_instance(given, Mesh, "a mesh", 'Write dt.Mesh({"data": 2, "model": 4}).')


def _checked_sizes(axes: Mapping[str, int]) -> dict[str, int]:
    try:
        sizes = {name: operator.index(size) for name, size in dict(axes).items()}
    except (TypeError, ValueError):
        raise DTensorError(f"{axes!r} is not a mesh", 'Map names to sizes: {"data": 2, "model": 4}.') from None
    for name, size in sizes.items():
        if not isinstance(name, str) or name in _RESERVED or not _AXIS_NAME.fullmatch(name):
            raise DTensorError(
                f"{name!r} cannot name a mesh axis",
                f"Use a name without spaces or any of ,+|=: and other than {', '.join(_RESERVED)}.",
            )
        if size < 1:
            raise DTensorError(f"the mesh axis {name!r} has size {size}", "Sizes start at 1.")
    if math.prod(sizes.values()) > MAX_DEVICES:
        raise DTensorError(f"the mesh {sizes} has over {MAX_DEVICES:,} devices", "Use a smaller mesh.")
    return sizes


def _checked_devices(devices: Sequence[Any] | Array, count: int) -> tuple[int, ...] | None:
    ids = as_ndarray(devices).ravel()
    if ids.dtype.kind not in "iu" or len(ids) != count or len(np.unique(ids)) != count or ids.min() < 0:
        raise DTensorError(
            f"a mesh of {count} devices cannot have the ids {np.array2string(ids, threshold=16)}",
            f"Give {count} different whole numbers from 0 up.",
        )
    return None if (ids == np.arange(count)).all() else tuple(ids.tolist())


def group_size(axes: Iterable[Axis]) -> int:
    size = 1
    for axis in axes:
        size *= axis.size
    return size


def bits_of(axes: Axes) -> int:
    """The mesh axes of which `axes` use some part, as a set of bits."""
    bits = 0
    for axis in axes:
        bits |= axis.bit
    return bits


def index_in(axes: Axes, position: int) -> int:
    """The index of the device at `position` in its group over `axes`, major axis first."""
    index = 0
    for axis in axes:
        index = index * axis.size + position // axis.stride % axis.size
    return index


def merged(axes: Iterable[Axis]) -> Axes:
    """`axes` with neighbouring sub-axes joined and axes of size 1 dropped."""
    result: list[Axis] = []
    for axis in axes:
        if result and (last := result[-1]).bit == axis.bit and last.before * last.size == axis.before:
            result[-1] = axis.mesh.sub_axis(axis.name, last.before, last.size * axis.size)
        elif axis.size > 1:
            result.append(axis)
    return tuple(result)


def disjoint(first: Axes, second: Axes) -> bool:
    for a in first:
        for b in second:
            if a.bit == b.bit and a.overlaps(b):
                return False
    return True


def axes_text(axes: Axes) -> str:
    return "+".join(map(str, axes))
