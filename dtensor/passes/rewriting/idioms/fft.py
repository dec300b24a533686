"""Raises a 1-D transform, elementwise ops on its spectrum and the transform back into one fft_filter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dtensor.ir.builder import Builder
from dtensor.ir.ops import Block, Value
from dtensor.passes.rewriting.idioms import idiom
from expanders.core.body import Body
from expanders.core.signature import Signature
from expanders.core.template import Local, LocalEmitter
from expanders.fft.filtering import FORWARD_MODE
from layouts import Shape

MAX_TERMS = 128
"""How far back from an inverse transform to look."""


class Term(NamedTuple):
    """A value, and the dimensions of the spectrum that its own stand for."""

    value: Value
    dims: Shape


class _Expression:
    """The elementwise ops that lead to the operand of `back`. Named values stay outside, so that they survive."""

    def __init__(self, back: Signature, root: Value, block: Block) -> None:
        self.block = block
        self.back, self.shape, (self.dim,) = back, root.shape, back.attrs["dims"]
        self.root = Term(root, tuple(range(root.rank)))
        self.inputs: dict[Term, list[Term]] = {}  # every term, after those that it is computed from
        self.spectral: set[Term] = set()  # depends on a spectrum
        self.generated: set[Term] = set()  # depends on nothing but constants and the frequency
        stack, budget = [self.root], MAX_TERMS
        while stack:
            term = stack[-1]
            inputs = self._inputs(term)
            missing = [x for x in inputs if x not in self.inputs]
            if missing and budget > 0:
                stack += missing
                budget -= len(missing)
            elif stack.pop() not in self.inputs:
                self._classify(term, [] if missing else inputs)

    def _inputs(self, term: Term) -> list[Term]:
        value, op = term.value, term.value.op
        if not op or value.label:
            return []
        if op.sig.expander.is_elementwise:
            return [Term(x, term.dims if x.rank else ()) for x in op.operands]
        if op.kind == "broadcast_in_dim":
            (x,), dims = op.operands, tuple(term.dims[d] for d in op.attrs["dims"])
            if list(dims) == sorted(dims) and x.shape == tuple(self.shape[d] for d in dims):
                return [Term(x, dims)]
        return []

    def _classify(self, term: Term, inputs: list[Term]) -> None:
        self.inputs[term], op = inputs, term.value.op
        if self.is_spectrum(term) or not self.spectral.isdisjoint(inputs):
            self.spectral.add(term)
        elif inputs:
            if self.generated.issuperset(inputs):
                self.generated.add(term)
        elif op and (
            term.dims[op.attrs["dim"]] == self.dim if op.kind == "iota" else op.kind == "constant" and not term.dims
        ):
            self.generated.add(term)

    def is_spectrum(self, term: Term) -> bool:
        op, attrs = term.value.op, self.back.attrs
        if not op or op.kind != "fft" or term.value.label or term.value.type is not self.root.value.type:
            return False
        undone = {**attrs, "mode": FORWARD_MODE[attrs["mode"]], "norm": op.attrs["norm"]}
        # A spectrum from outside a loop must not be made again on each trip.
        return op.attrs == undone and op in reversed(self.block.ops)

    def is_inside(self, term: Term) -> bool:
        """Whether the body computes `term`. Any other is an operand, taken before it is broadcast."""
        op = term.value.op
        is_broadcast = op is not None and op.kind == "broadcast_in_dim"
        return term in self.generated or (bool(self.inputs[term]) and (term in self.spectral or is_broadcast))

    def needed(self) -> list[Term]:
        wanted = {self.root}
        for term in reversed(self.inputs):
            if term in wanted and self.is_inside(term):
                wanted.update(self.inputs[term])
        return [term for term in self.inputs if term in wanted]

    def body(self, operands: list[Term]) -> Body:
        def compute(emit: LocalEmitter, *args: Local) -> list[Local]:
            scalars = dict(zip(operands, args, strict=False))
            for term in filter(self.is_inside, self.needed()):
                op, inputs = term.value.op, [scalars[x] for x in self.inputs[term]]
                assert op
                if op.kind in ("iota", "broadcast_in_dim"):
                    scalars[term] = inputs[0] if inputs else emit.convert(args[-1], term.value.dtype)
                else:
                    scalars[term] = emit.op(op.kind, *inputs, **op.attrs)
            return [scalars[self.root]]

        return Body.build([*(term.value.dtype for term in operands), np.dtype(np.int64)], compute)


@idiom("fft")
def raise_filter(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    attrs = sig.attrs
    if len(attrs["dims"]) > 1 or attrs["mode"] not in FORWARD_MODE or not sig.results[0].size:
        return None
    expression = _Expression(sig, operands[0], builder.block)
    if expression.root not in expression.spectral:
        return None
    outside = [term for term in expression.needed() if not expression.is_inside(term)]
    spectra = [term for term in outside if term in expression.spectral]
    factors = [term for term in outside if term not in expression.spectral]
    transforms = [term.value.op for term in spectra if term.value.op]
    return builder.ops(
        "fft_filter",
        *(op.operands[0] for op in transforms),
        *(term.value for term in factors),
        dim=expression.dim,
        mode=attrs["mode"],
        norm=attrs["norm"],
        norms=tuple(op.attrs["norm"] for op in transforms),
        maps=tuple(term.dims for term in factors),
        body=expression.body(spectra + factors),
    )
