"""A JAX primitive that runs a program's per-device StableHLO, for use inside `jax.shard_map`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import batching, mlir
from jaxlib import lapack

from dtensor.backends.stablehlo.syntax import types_text
from dtensor.backends.stablehlo.writer import Writer
from layouts import DTensorError, TensorType

if TYPE_CHECKING:
    from dtensor.program import Program

_PRIMITIVE = Primitive("dtensor_program")
_PRIMITIVE.multiple_results = True


class PerDevice:
    """A program as a JAX function from shards to shards. Device i of the JAX mesh has the i-th smallest id."""

    def __init__(self, program: Program, weak: Sequence[bool] = ()) -> None:
        """`weak` says which results promote as Python numbers do."""
        body, writer = program.body, Writer("  ")
        self.results: tuple[TensorType, ...] = tuple(x.type for x in body.results)
        self.weak = weak or [False] * len(self.results)
        arguments, declared = writer.arguments([x.type for x in body.args])
        writer.terminate("return", writer.block(body, arguments), self.results)
        self.text = "\n".join([f"func.func @main({declared}) -> ({types_text(self.results)}) {{", *writer.lines, "}"])

    def __call__(self, *shards: Any) -> list[Any]:
        return list(_PRIMITIVE.bind(*shards, body=self))


def _result_types(*_: Any, body: PerDevice) -> list[Any]:
    return [jax.core.ShapedArray(t.shape, t.dtype, weak) for t, weak in zip(body.results, body.weak, strict=True)]


def unsupported(transformation: str) -> DTensorError:
    return DTensorError(f"there is no {transformation} around dt.jit", "Apply it inside: dt.jit(transformation(f)).")


def _batch(*_: Any, **__: Any) -> NoReturn:
    raise unsupported("vmap, and so no jacrev,")


def _lower(context: Any, *operands: Any, body: PerDevice) -> Any:
    if '"lapack_' in body.text:  # JAX loads LAPACK only when it lowers such a call itself
        lapack.prepare_lapack_call("getrf_ffi", np.dtype(np.float32))
    outer, inner = context.module_context, ir.Module.parse(body.text)
    types = ir.SymbolTable(inner.operation)["main"].type.results
    name = mlir.merge_mlir_modules(outer.module, "dtensor_program", inner, dst_symtab=outer.symbol_table)
    return func.CallOp(types, ir.FlatSymbolRefAttr.get(name), list(operands)).results


_PRIMITIVE.def_abstract_eval(_result_types)
batching.primitive_batchers[_PRIMITIVE] = _batch
mlir.register_lowering(_PRIMITIVE, _lower)
