"""Statements: ops as the text has them, before they are lowered onto the op set."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dtensor.frontends.stablehlo.shardings import Meshes
from dtensor.frontends.stablehlo.tokens import Attributes, Dense
from dtensor.ir.builder import Builder
from dtensor.ir.ops import Block, Op, Value
from dtensor.passes.rewriting.refine import Deferred, Refiner, constant_of
from expanders.core.body import Body
from expanders.core.expander import Expander
from expanders.core.registry import find
from expanders.core.signature import require, signature
from expanders.core.template import Local, LocalEmitter
from layouts import Array, DTensorError, Shape, TensorType
from layouts.types import DType

_MAX_ATTRIBUTE_SIZE = 1 << 22
_REMEDIES = {
    r"hlo\.(infeed|outfeed|send|recv)$|^@xla_\w*python\w*callback": (
        "A program cannot reach its host. Remove callbacks and debug prints, and pass data as arguments and results."
    ),
    r"hlo\.(all_|collective_|reduce_scatter|cross-replica|partition_id|replica_id)": (
        "The module is per-device code. Write it with jax.shard_map, or give the program as it was before partitioning."
    ),
    r"^@(cu|hip)(solver|sparse)?_": 'Lower the function for the "cpu" platform.',
}
"""For the unknown ops that registering a kernel would not serve."""


class NotYet(Exception):
    """The statement cannot be lowered until calls are inlined and shape arithmetic is folded."""


@dataclasses.dataclass(slots=True)
class Statement:
    """`attrs` has the pretty or the generic form's names, and `words` what the pretty form gives by position."""

    name: str
    kind: str  # the name without its dialect
    operands: Sequence[Value]
    results: Sequence[TensorType]
    attrs: Attributes
    words: Sequence[Any]
    regions: tuple[Block, ...]
    meshes: Meshes
    refiner: Refiner | None = None  # once all that can be inlined and folded has been

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype

    def get(self, *names: str, default: Any = None) -> Any:
        """The attribute with the first of `names` that is there. It is required unless it has a default."""
        for name in names:
            if name in self.attrs:
                return self.attrs[name]
        if default is None:
            raise DTensorError(f"{self.name} has no attribute {names[0]!r}", "Add it.")
        return default

    def integer(self, *names: str, default: int | None = None) -> int:
        (value,) = integers((self.get(*names, default=default),))
        return value

    def ints(self, *names: str, default: Shape | None = None) -> Shape:
        return integers(self.get(*names, default=default))

    def pairs(self, *names: str, count: int) -> tuple[tuple[int, int], ...]:
        """A list of pairs such as a padding, which is `count` pairs of zeros by default."""
        flat = self.ints(*names, default=(0, 0) * count)
        return tuple(zip(flat[::2], flat[1::2], strict=True))

    def open(self, name: str) -> None:
        """Make the entries of a nested attribute the statement's own."""
        self.attrs = self.attrs | dict(self.attrs.get(name) or {})

    def known(self, index: int) -> Array:
        """The value of an operand that has to be a constant."""
        self.wait()
        value: Array | None = constant_of(self.operands[index])
        if value is None:
            raise DTensorError(
                f"operand {index} of {self.name} depends on the data, and not only on the shapes of the inputs",
                "Use an op with a fixed result size, such as jnp.nonzero(x, size=n) or jnp.where(mask, x, 0).",
            )
        return value

    def sizes(self, index: int) -> Shape:
        return integers(tuple(self.known(index).ravel().tolist()))

    def wait(self) -> Refiner:
        """Put the statement off until `refine` runs, unless it is running."""
        if self.refiner is None:
            raise NotYet
        return self.refiner

    def body(self, index: int = 0) -> Body:
        """A region as a scalar function. It may use constants from outside."""
        block = self.regions[index]
        outer = [x.op for x in block.captures()]
        if any(op is None or op.kind != "constant" for op in outer) or any(map(_is_unresolved, block.ops)):
            self.wait()

        def replay(emit: LocalEmitter, *args: Local) -> list[Local]:
            values = dict(zip(block.args, args, strict=True))
            for op in [*outer, *block.ops]:
                if op is None or not all(x in values for x in op.operands):
                    raise DTensorError(
                        f"the region of {self.name} uses a value from outside it that is not a constant",
                        "Pass that value as a further operand of the op.",
                    )
                operands = [values[x] for x in op.operands]
                is_copy = op.kind in ("broadcast_in_dim", "reshape", "transpose", "relayout")
                values.update(zip(op.results, operands if is_copy else emit.add(op.sig, operands), strict=True))
            require(not any(x.rank for x in values), f"the region of {self.name} holds a tensor", "Use scalars.")
            return [values[x] for x in block.results]

        return Body.build([x.dtype for x in block.args], replay)


def _is_unresolved(op: Op) -> bool:
    return op.kind == "call" or isinstance(op.sig.expander, Deferred)


def integers(value: Any) -> Shape:
    """A list attribute, nested or dense, as flat whole numbers."""
    if isinstance(value, Dense) and value.type.size <= _MAX_ATTRIBUTE_SIZE:
        value = tuple(np.broadcast_to(value.array, value.type.shape).ravel().tolist())
    elif value and isinstance(value, tuple) and type(value[0]) is tuple:
        value = tuple([n for row in value for n in row])
    for n in value if type(value) is tuple else [None]:
        if not isinstance(n, int) or abs(n) >= 1 << 63:
            raise DTensorError(f"expected whole numbers, but found {str(value)[:60]}", "Correct the op's attributes.")
    found: Shape = value
    return found


Lowering = Callable[[Builder, Statement], Sequence[Value] | Value]
LOWERINGS: dict[str, Lowering] = {}
"""By an op's name without its dialect, or by "@" and the target of a custom call."""


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    def add(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return add


@dataclasses.dataclass(eq=False, kw_only=True)
class Foreign(Expander):
    """An op outside the op set. It has no kernel and no rule, but it prints."""

    statement: Statement


def keep(builder: Builder, s: Statement, kind: str, has_effects: bool) -> Sequence[Value]:
    """Append the statement as the op that a user registered under its name, or else as an unknown op."""
    if ("." in kind or kind.startswith("@")) and not s.regions and find(kind):
        return builder.ops(kind, *s.operands, **_summary(s.attrs))
    results, kept = tuple(s.results), dataclasses.replace(s, operands=(), regions=())
    if not all(t.is_static for t in results):
        raise DTensorError(f"the result shapes of the unknown op {kind} cannot be inferred", "Export static shapes.")
    op = Foreign(kind, lambda *_, **__: results, statement=kept, has_effects=has_effects, may_duplicate=not has_effects)
    op.remedy = next((remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, kind)), op.remedy)
    return append(builder, s, op)


def append(builder: Builder, s: Statement, expander: Expander) -> Sequence[Value]:
    sig = signature(expander, tuple([x.type for x in s.operands]), _summary(s.attrs), tuple(s.results))
    return builder.add(sig, s.operands, s.regions)


def _summary(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The plain attributes, which the printer shows."""
    plain = {name: value for name, value in attrs.items() if isinstance(value, int | float | str) and value != ""}
    return {name: value for name, value in plain.items() if not name.startswith("sdy.")}
