"""Keeps the layout of a small weight from spreading to the large tensors that it is multiplied with.

An axis that splits the tokens leaves a contraction's weight to be gathered, or its gradient to be reduced. On a
dimension of the weight it would leave one of the large tensors so instead. Where that is far dearer, and no other
contraction contests the axis, the weight does not propose it. Sets of axes are bit masks.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from dtensor.ir.ops import Value
from dtensor.passes.planning.flow import Node
from expanders.core.expander import ManyOptions
from expanders.core.factors import FactorExpander
from expanders.core.options import Options
from expanders.core.signature import Signature
from layouts import Axes, Shape, group_size
from layouts.mesh import bits_of

DEARER = 4


class Weight(NamedTuple):
    """The small tensor of a contraction: an annotated operand, or else the result."""

    position: int
    dims: Shape  # those whose splitting leaves a far larger tensor whole or partial
    ratio: float  # the least such tensor's size over the weight's
    tokens: tuple[tuple[int, int], ...]  # what the weight lacks, as a large tensor's position and dimension
    axes: int = -1  # that it does not propose for `dims`

    def heeded(self, known: ManyOptions) -> ManyOptions:
        i = self.position
        return (*known[:i], _without(known[i], self.dims, self.axes), *known[i + 1 :])


def find_weights(nodes: Sequence[Node], annotated: Collection[Value]) -> dict[Node, Weight]:
    """The contractions that have a weight. It proposes nothing for its `dims` until `settle_weights` says what."""
    weights = {}
    for node in nodes:
        if node.sig.kind == "dot_general" and not node.sig.attrs["batch"][0]:
            given = [i for i, x in enumerate(node.operands) if _source(x) in annotated]
            if weight := next(filter(None, [_weight(node.sig, i) for i in (*given, 2)]), None):
                weights[node] = weight
    return weights


def settle_weights(weights: Mapping[Node, Weight], known: Mapping[Node, ManyOptions]) -> dict[Node, Weight]:
    """Once all else has spread: the weights, holding back only the axes that are best left on the tokens."""
    quiet = -1
    for sig, options in {(node.sig, options) for node, options in known.items() if node.sig.expander.flops}:
        steady = sig.expander.steady_axes(sig, options)
        for x in options:
            quiet &= steady | ~x.bits
    settled = functools.cache(lambda sig, weight, options: weight._replace(axes=quiet & _on_tokens(sig, weight, options)))
    return {node: settled(node.sig, weight, known[node]) for node, weight in weights.items()}


def _source(x: Value) -> Value:
    op = x.op
    return op.operands[0] if op and op.sig.kind in ("convert", "transpose") else x


@functools.cache
def _weight(sig: Signature, position: int) -> Weight | None:
    assert isinstance(sig.expander, FactorExpander)
    rule, sizes = sig.expander.rule_of(sig), [x.size for x in sig.operands + sig.results]
    tensors = rule.operands + rule.results
    own, large = tensors[position], [i for i, size in enumerate(sizes) if size >= DEARER * sizes[position] > 0]
    left = {d: sizes[i] for i in large for d, factor in enumerate(own) if factor not in tensors[i]}
    tokens = tuple([(i, d) for i in large[:1] for d, factor in enumerate(tensors[i]) if factor not in own])
    return Weight(position, (*left,), min(left.values()) / sizes[position], tokens) if left else None


def _on_tokens(sig: Signature, weight: Weight, known: ManyOptions) -> int:
    """The axes that split the tokens evenly, and that would cost far more on the weight."""
    axes: Axes = ()
    for i, dim in weight.tokens:
        for choice in (choices := known[i].dims[dim]):
            if len(choices) > 1 or (sig.operands + sig.results)[i].shape[dim] % group_size(choice):
                return 0
            axes += choice
    # The tokens' other axes make the large tensor smaller, and not the weight.
    return bits_of(tuple([axis for axis in axes if weight.ratio * axis.size >= DEARER * group_size(axes)]))


@functools.cache
def _without(options: Options, dims: Shape, axes: int) -> Options:
    kept = [
        frozenset([choice for choice in choices if bits_of(choice) & ~axes]) if d in dims else choices
        for d, choices in enumerate(options.dims)
    ]
    return Options.of(options.mesh, kept)
