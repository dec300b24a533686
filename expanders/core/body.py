"""Bodies: the scalar functions inside reduce, sort, scatter and the window ops, as hashable attributes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from expanders.core.emitter import Emitter, V
from expanders.core.signature import Signature
from expanders.core.template import Local, LocalEmitter
from layouts import Array, DTensorError, TensorType
from layouts.types import DType, kind_of


class Body(NamedTuple):
    """Elementwise ops and constants on scalars. Values are numbered: the arguments, then each step's result."""

    args: tuple[DType, ...]
    steps: tuple[tuple[Signature, tuple[int, ...]], ...]
    results: tuple[int, ...]

    @staticmethod
    def build(args: Iterable[DType], function: Callable[..., Iterable[Local]]) -> Body:
        """The body of `function(emitter, *scalars)`."""
        dtypes = tuple(args)
        emit = LocalEmitter(TensorType((), dtype) for dtype in dtypes)
        template = emit.finish(function(emit, *emit.operands))
        for sig, _ in template.steps:
            if not (sig.expander.is_elementwise or sig.kind in ("constant", "bitcast_convert")) or sig.results[0].rank:
                remedy = "Use only elementwise ops on scalars there."
                raise DTensorError(f"a reducer or comparator cannot hold {sig}", remedy)
        return Body(dtypes, template.steps, template.results)

    @staticmethod
    @functools.cache
    def of(kind: str, dtype: DType) -> Body:
        """The body that applies one binary op, such as "add"."""
        return Body.build((dtype, dtype), lambda emit, x, y: [emit.op(kind, x, y)])

    @property
    @functools.lru_cache(1024)  # noqa: B019 (bounded)
    def simple(self) -> str:
        """The kind of the one binary op that this body applies to its arguments, or ""."""
        if len(self.args) == 2 and len(self.steps) == 1 and self.results == (2,):
            sig, operands = self.steps[0]
            if operands == (0, 1) or (operands == (1, 0) and sig.kind in _COMMUTATIVE):
                return sig.kind
        return ""

    @property
    @functools.lru_cache(1024)  # noqa: B019 (bounded)
    def reduction(self) -> str:
        """ "sum", "max" or "min" if a partial layout can stand for this body, or ""."""
        if kind_of(self.args[0]) == "b":
            return {"or": "max", "add": "max", "maximum": "max", "and": "min", "minimum": "min"}.get(self.simple, "")
        if kind_of(self.args[0]) == "c":
            return "sum" if self.simple == "add" else ""
        return {"add": "sum", "maximum": "max", "minimum": "min"}.get(self.simple, "")

    def run(self, *arrays: Array) -> list[Array]:
        """Apply the body to whole arrays of one shape, elementwise."""
        values = list(arrays)
        for sig, operands in self.steps:
            assert sig.expander.kernel
            values.append(sig.expander.kernel(*[values[i] for i in operands], **sig.attrs))
        shape = np.broadcast_shapes(*map(np.shape, arrays))
        return [np.broadcast_to(values[i], shape) for i in self.results]

    def inline(self, emit: Emitter[V], operands: Sequence[V]) -> list[V]:
        """Emit the body as ordinary elementwise ops on `operands`."""
        values = list(operands)
        for sig, indices in self.steps:
            values.append(emit.op(sig.kind, *[values[i] for i in indices], **sig.attrs))
        shape = max((x.shape for x in operands), key=len)
        return [values[i] if values[i].rank else emit.broadcast(values[i], shape, ()) for i in self.results]

    def __repr__(self) -> str:
        return self.simple or f"body({' '.join(sig.kind for sig, _ in self.steps)})"


_COMMUTATIVE = ("add", "multiply", "maximum", "minimum", "and", "or", "xor")
