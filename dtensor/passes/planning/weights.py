"""Keeps the layout of a small weight from spreading to the large tensors that it is multiplied with.

An axis that splits the tokens leaves a contraction's weight to be gathered, or its gradient to be reduced. On a
dimension of the weight it would leave one of the large tensors so instead. Where that is far dearer, and no other
contraction contests the axis, the weight does not propose it. Sets of axes are bit masks.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dtensor.ir.ops import Value
from dtensor.passes.planning.flow import Node, options_of
from expanders.core.expander import ManyOptions
from expanders.core.factors import FactorExpander
from expanders.core.options import Options
from expanders.core.signature import Signature
from layouts import Axes, Layout, Shape, group_size
from layouts.mesh import bits_of

MIN_WEIGHTS = 16  # with fewer, weighing everything is quick enough
DEARER = 4  # a tensor is large if it is this many times its weight
MARGIN = 2  # and dear to move if this many times all its weights, since their gradients may be reduced in full


class Weight(NamedTuple):
    """The small tensor of a contraction: an annotated operand, or the result."""

    position: int
    dims: Shape  # those whose splitting leaves a far larger tensor whole or partial
    large: Shape  # the positions of those tensors
    tokens: tuple[tuple[int, int], ...]  # what the weight lacks, as a large tensor's position and dimension
    axes: int  # that it does not propose for `dims`

    @functools.cache  # noqa: B019 (there are few weights)
    def heeded(self, known: ManyOptions) -> ManyOptions:
        i = self.position
        return (*known[:i], _without(known[i], self.dims, self.axes), *known[i + 1 :])


def find_weights(nodes: Sequence[Node], annotated: Mapping[Value, Layout]) -> dict[Node, Weight]:
    """The contractions that have a weight. Until `settle_weights`, it holds back any axis that tokens may have."""
    weights, weight_of = {}, functools.cache(_weight)
    others = dict(annotated)
    for node in [node for node in nodes if node.sig.kind in ("dot_general", "gather")]:
        sources = list(map(_source, node.operands))
        if node.sig.kind == "gather":
            others.pop(sources[0], None)
        elif weight := weight_of(node.sig, *map(annotated.__contains__, sources)):
            weights[node] = weight
            if weight.position < len(sources):
                others.pop(sources[weight.position], None)
    if len(weights) < MIN_WEIGHTS:
        return {}
    axes = functools.reduce(operator.or_, [layout.bits for layout in others.values()], 0)
    holding = {weight: weight._replace(axes=axes) for weight in set(weights.values())}
    return {node: holding[weight] for node, weight in weights.items()}


def settle_weights(weights: Mapping[Node, Weight], nodes: Sequence[Node]) -> dict[Node, Weight]:
    """Once all else has spread: the weights, holding back only the axes that are best left on the tokens."""
    quiet = -1
    for sig, its_options in {(node.sig, node.known) for node in nodes if node.sig.expander.flops}:
        quiet &= sig.expander.steady_axes(sig, its_options) | ~_offered(its_options)
    served = Counter[Value]()  # moving one large tensor would spare moving every weight that meets it
    for node, weight in weights.items():
        values = node.values
        for i in weight.large:
            served[_source(values[i])] += values[weight.position].type.size
    settled, on_tokens = {}, functools.cache(_on_tokens)
    for node, weight in weights.items():
        values = node.values
        margin = min([values[i].type.size / served[_source(values[i])] for i in weight.large])
        axes = on_tokens(node.sig, weight, options_of(values), margin)
        settled[node] = weight if weight.axes == axes & quiet else weight._replace(axes=weight.axes & axes & quiet)
    return settled


def _offered(options: ManyOptions) -> int:
    return functools.reduce(operator.or_, [x.bits for x in options])


def _source(x: Value) -> Value:
    op = x.op
    return op.operands[0] if op and op.sig.kind in ("convert", "transpose") else x


def _weight(sig: Signature, *is_annotated: bool) -> Weight | None:
    assert isinstance(sig.expander, FactorExpander)
    if sig.attrs["batch"][0]:
        return None
    rule, sizes = sig.expander.rule_of(sig), [x.size for x in sig.operands + sig.results]
    size, position = min(itertools.compress(zip(sizes, range(3), strict=True), (*is_annotated, True)))
    tensors, large = rule.operands + rule.results, [i for i in range(3) if sizes[i] >= DEARER * size > 0]
    left = {d: i for i in large for d, factor in enumerate(tensors[position]) if factor not in tensors[i]}
    if not left:
        return None
    tokens = [(large[0], d) for d, factor in enumerate(tensors[large[0]]) if factor not in tensors[position]]
    return Weight(position, tuple(left), tuple(sorted(set(left.values()))), tuple(tokens), 0)


def _on_tokens(sig: Signature, weight: Weight, known: ManyOptions, margin: float) -> int:
    """The axes that split the tokens evenly, and that would cost far more on the weight."""
    if _offered(known) != bits_of(known[0].mesh.axes):
        return 0  # the contest for an axis is what offers the product the idle ones
    axes: Axes = ()
    for i, dim in weight.tokens:
        for choice in (choices := known[i].dims[dim]):
            if len(choices) > 1 or (sig.operands + sig.results)[i].shape[dim] % group_size(choice):
                return 0
            axes += choice
    # The tokens' other axes make the large tensor smaller, and not the weight.
    return bits_of(tuple([axis for axis in axes if margin * axis.size >= MARGIN * group_size(axes)]))


@functools.cache
def _without(options: Options, dims: Shape, axes: int) -> Options:
    kept = [
        frozenset([choice for choice in choices if bits_of(choice) & ~axes]) if d in dims else choices
        for d, choices in enumerate(options.dims)
    ]
    return Options.of(options.mesh, kept)
