"""An op that a user registered, as the ops that its NumPy kernel traces to."""

from __future__ import annotations

import functools

from dtensor.frontends.numpy import trace
from dtensor.passes.rewriting.simplify import simplify
from expanders.core.signature import Signature, require
from expanders.core.template import LocalEmitter, Template
from expanders.user_ops import USER_KERNELS
from layouts import DTensorError


def traced_kernel(sig: Signature) -> Template:
    kernel = functools.partial(USER_KERNELS[sig.kind], **{k: v for k, v in sig.attrs.items() if k != "is_stateless"})
    try:
        require(not sig.expander.has_effects, "it may have side effects")
        graph = simplify(trace(lambda *operands: kernel(*operands), *sig.operands))
        require(not any(op.regions or op.kind == sig.kind for op in graph.body.ops), "it has control flow")
        require(tuple(x.type for x in graph.body.results) == sig.results, "it gives other types when it is traced")
    except (DTensorError, TypeError, AttributeError) as error:
        raise DTensorError(
            f"the kernel of {sig} cannot be traced into StableHLO: {getattr(error, 'problem', error)}",
            'Run it on the "local" or "mpi" engine, or write it in plain NumPy and declare has_effects=False.',
        ) from None
    emit = LocalEmitter(sig.operands)
    values = dict(zip(graph.inputs, emit.operands, strict=True))
    for op in graph.body.ops:
        values.update(zip(op.results, emit.add(op.sig, [values[x] for x in op.operands]), strict=True))
    return emit.finish(values[x] for x in graph.body.results)
