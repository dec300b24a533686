"""Layouts: immutable, canonical and interned, so equality is identity."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Final

from layouts.errors import DTensorError, require_instance
from layouts.mesh import Axes, Axis, Mesh, axes_text, bits_of, group_size, merged
from layouts.types import Shape, TensorType

if TYPE_CHECKING:
    from layouts.pictures import Picture


class _Open(enum.Enum):
    ANY = "?"

    def __repr__(self) -> str:
        return "ANY"


ANY: Final = _Open.ANY
UNSHARDED: Final = None
REDUCTIONS = ("sum", "max", "min")

Entry = str | Axis | _Open | Sequence[str | Axis | _Open] | None
_interned: dict[object, Layout] = {}


class Layout:
    """How a tensor lies on a mesh.

    Each entry of `spec` is None, an axis name, a tuple of names (major first), or ANY; a tuple that ends in
    ANY may gain further axes. The value has yet to be reduced over `partial`, by `reduction`. Open dimensions
    never take the axes in `replicated`.
    """

    __slots__ = (
        "_locals", "bits", "counts", "dims", "marks", "mesh", "open", "partial", "partial_bits", "reduction",
        "replicated", "shards",
    )  # fmt: skip

    mesh: Mesh
    dims: tuple[Axes, ...]
    partial: Axes
    reduction: str  # empty unless `partial`
    open: tuple[int, ...]
    replicated: Axes
    counts: tuple[int, ...]  # blocks along each dimension
    shards: int
    bits: int  # the `bit` of each axis that splits a dimension
    partial_bits: int
    _locals: dict[TensorType, TensorType]
    marks: tuple[bool, int | None] | None  # see `marked`

    def __new__(
        cls,
        spec: Iterable[Entry],
        mesh: Mesh,
        partial: Iterable[str | Axis] | str = (),
        reduction: str = "sum",
        replicated: Iterable[str | Axis] | str = (),
    ) -> Layout:
        if not isinstance(mesh, Mesh) or isinstance(spec, str) or not isinstance(spec, Iterable):
            raise DTensorError("a layout takes a list and a mesh", 'Write Layout(["data", None], mesh).')
        entries = [_names(entry) for entry in spec]
        opened = tuple(d for d, names in enumerate(entries) if names[-1:] == [ANY])
        groups = [names[: -1 if d in opened else None] for d, names in enumerate(entries)]
        *dims, pending, barred = (
            [mesh.axis(name) for name in names] for names in (*groups, _names(partial), _names(replicated))
        )
        _refuse_repeats([axis for axes in (*dims, pending, barred) for axis in axes], entries)
        if pending and reduction not in REDUCTIONS:
            raise DTensorError(f"{reduction!r} is not a reduction", f"Choose from {', '.join(REDUCTIONS)}.")
        layout = Layout.of(mesh, tuple(map(merged, dims)), merged(sorted(pending)), reduction)
        if not opened:
            return layout
        key = (layout, opened, merged(sorted(barred)))
        return _interned.setdefault(key, _create(mesh, layout.dims, layout.partial, reduction, *key[1:]))

    @staticmethod
    def of(mesh: Mesh, dims: tuple[Axes, ...], partial: Axes = (), reduction: str = "") -> Layout:
        """The unchecked constructor: each tuple is already merged, and `partial` sorted."""
        key = (mesh, dims, partial, reduction) if partial else (mesh, dims)
        return _interned.get(key) or _interned.setdefault(key, _create(mesh, dims, partial, reduction))

    @staticmethod
    def whole(mesh: Mesh, rank: int) -> Layout:
        """Every device holds the whole tensor."""
        return Layout.of(mesh, ((),) * rank)

    @staticmethod
    def from_string(text: str) -> Layout:
        """Read TensorFlow DTensor's form, "sharding_specs:x,unsharded, mesh:|x=2|*CPU"."""
        from layouts.strings import layout_from_string

        return layout_from_string(text)

    def to_string(self) -> str:
        """TensorFlow DTensor's form, extended where that cannot say this layout."""
        from layouts.strings import layout_to_string

        return layout_to_string(self)

    def marked(self, parted: bool, match: int | None) -> Layout:
        """The same blocks with TensorFlow's `parted`, or its `match` on an open dimension, for `to_string` to print."""
        if not parted and match is None:
            return self
        twin = _create(self.mesh, self.dims, self.partial, self.reduction, self.open, self.replicated)
        twin.marks = (parted, match)
        return _interned.setdefault((self, twin.marks), twin)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.marks:
            return Layout.from_string, (self.to_string(),)
        return Layout, (self.spec, self.mesh, self.partial, self.reduction, self.replicated)

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def axes(self) -> Axes:
        """The axes that split some dimension."""
        return sum(self.dims, ())

    @property
    def is_replicated(self) -> bool:
        return self.shards == 1 and not self.partial

    @property
    def spec(self) -> list[Entry]:
        entries: list[Any] = [(*map(str, axes), *[ANY] * (d in self.open)) for d, axes in enumerate(self.dims)]
        return [names if len(names) > 1 else names[0] if names else None for names in entries]

    def with_dim(self, dim: int, axes: Iterable[Axis]) -> Layout:
        dims = (*self.dims[:dim], merged(axes), *self.dims[dim + 1 :])
        return Layout.of(self.mesh, dims, self.partial, self.reduction)

    def with_partial(self, axes: Iterable[Axis], reduction: str) -> Layout:
        return Layout.of(self.mesh, self.dims, merged(sorted(axes)), reduction)

    def reduced(self) -> Layout:
        """The same blocks, closed and with nothing pending."""
        return Layout.of(self.mesh, self.dims)

    def local_shape(self, shape: Sequence[int]) -> Shape:
        """The one split rule: blocks of ceil(size / count), padded at the end."""
        return tuple([-(-size // count) for size, count in zip(shape, self.counts, strict=True)])

    def local_type(self, whole: TensorType) -> TensorType:
        local = self._locals.get(whole) if self.bits else whole
        if local is None:
            local = self._locals[whole] = whole.of(self.local_shape(whole.shape), whole.dtype)
        return local

    def divides(self, shape: Sequence[int]) -> bool:
        return not any(map(operator.mod, shape, self.counts))

    def picture(self, shape: Sequence[int] | None = None) -> Picture:
        """Which device holds which block: to print, or to show in a notebook."""
        from layouts.pictures import layout_picture

        return layout_picture(self, shape)

    def _repr_html_(self) -> str:
        return self.picture()._repr_html_()

    def __str__(self) -> str:
        entries = ("+".join([*map(str, axes), *["?"] * (d in self.open)]) or "_" for d, axes in enumerate(self.dims))
        pending = f" partial {self.reduction}({axes_text(self.partial)})" if self.partial else ""
        return f"[{','.join(entries)}]{pending}"

    def __repr__(self) -> str:
        words = [repr(self.spec), repr(self.mesh)]
        if self.partial:
            words += [f"partial={list(map(str, self.partial))}", f"reduction={self.reduction!r}"]
        if self.replicated:
            words.append(f"replicated={list(map(str, self.replicated))}")
        return f"Layout({', '.join(words)})"


def local_types(layouts: Sequence[Layout], wholes: Sequence[TensorType]) -> tuple[TensorType, ...]:
    """Spelled out for one or two, which is several times as quick."""
    if len(wholes) == 1:
        return (layouts[0].local_type(wholes[0]),)
    if len(wholes) == 2:
        return layouts[0].local_type(wholes[0]), layouts[1].local_type(wholes[1])
    return tuple(map(Layout.local_type, layouts, wholes))


def require_layout(given: object, place: str = "") -> None:
    require_instance(given, Layout, "a layout", 'Write dt.Layout(["data", None], mesh).', place)


def _create(
    mesh: Mesh,
    dims: tuple[Axes, ...],
    partial: Axes,
    reduction: str,
    opened: tuple[int, ...] = (),
    replicated: Axes = (),
) -> Layout:
    self = object.__new__(Layout)
    self.mesh, self.dims, self.open, self.replicated, self.marks = mesh, dims, opened, replicated, None
    self.partial, self.reduction = partial, reduction if partial else ""
    self.counts = tuple(map(group_size, dims))
    self.shards, self.bits, self.partial_bits = math.prod(self.counts), bits_of(sum(dims, ())), bits_of(partial)
    self._locals = {}
    return self


def _names(entry: object) -> list[Any]:
    if entry is None or entry == "unsharded":
        return []
    return list(entry) if isinstance(entry, Iterable) and not isinstance(entry, str) else [entry]


def _refuse_repeats(axes: list[Axis], entries: object) -> None:
    for i, axis in enumerate(axes):
        if any(axis is other or axis.overlaps(other) for other in axes[:i]):
            raise DTensorError(
                f"the layout {entries} uses the mesh axis {axis.name!r} twice",
                "An axis can split one dimension only; leave the other unsharded or use another axis.",
            )
