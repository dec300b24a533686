"""Branches and loops, as in jax.lax. Outside a trace they run at once, as plain Python."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from dtensor.frontends.numpy.context import active, current, refusal
from dtensor.frontends.numpy.operands import Tensor, as_value, cast, drop_dims, dtype_of, insert_dims, lift, specimen
from dtensor.frontends.numpy.tracer import Tracer, is_weak
from dtensor.frontends.numpy.tracing import as_tracer, map_leaves, stand_in_for
from dtensor.ir.ops import Block, Value, new_value
from dtensor.ir.trees import Tree
from layouts import DTensorError, TensorType

Function = Callable[..., Any]


def cond(pred: Tensor, if_true: Function, if_false: Function, *operands: Any) -> Any:
    """`if_true(*operands)` or `if_false(*operands)`, which must return the same nesting, shapes and dtypes."""
    _require_scalar(pred, "the predicate of dt.cond", "biuf")
    return _branch(lift(pred, bool) if isinstance(pred, Tracer) else bool(pred), [if_false, if_true], operands)


def switch(index: Tensor, branches: Sequence[Function], *operands: Any) -> Any:
    """`branches[index](*operands)`, with `index` clamped to the branches that there are."""
    _require_scalar(index, "the index of dt.switch", "iu")
    if not branches:
        raise refusal("dt.switch has no branches", "Give at least one.")
    return _branch(np.clip(index, 0, len(branches) - 1), branches, operands)


def while_loop(cond: Function, body: Function, init: Any) -> Any:
    """`while cond(carry): carry = body(carry)`. The carry keeps its nesting, shapes and dtypes."""
    if current() is not None:
        return _loop(cond, body, init)
    carry = _copied(init)
    while cond(carry):
        carry = _copied(body(carry))
    return carry


def fori_loop(start: Tensor, stop: Tensor, body: Function, init: Any) -> Any:
    """`for i in range(start, stop): carry = body(i, carry)`. `i` promotes as a Python int does."""
    for bound in (start, stop):
        _require_scalar(bound, "a bound of dt.fori_loop", "iu")
    first, end = (Tracer(as_value(n, np.int64), weak=True) if isinstance(n, Tracer) else int(n) for n in (start, stop))

    def condition(state: tuple[Tensor, Any]) -> Tensor:
        return state[0] < end

    def step(state: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        return state[0] + 1, body(*state)

    if current() is not None and isinstance(first, int) and isinstance(end, int):
        return _loop(condition, step, (first, init), trip_count=max(end - first, 0))[1]
    return while_loop(condition, step, (first, init))[1]


def scan(f: Function, init: Any, xs: Any = None, length: int | None = None, reverse: bool = False) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each `x` along the first axis of `xs`; give the carry and the stacked `y`."""
    count = _scan_length(xs, length)
    if current() is not None:
        return _Scan(f, xs, count, reverse).build(init)
    if not count:
        raise refusal("a scan of no steps has no result to take shapes from", "Trace it, or skip the call.")
    carry, ys = _copied(init), []
    for i in reversed(range(count)) if reverse else range(count):
        carry, y = _copied(_pair(f(carry, _copied(map_leaves(operator.itemgetter(i), xs)))))
        ys.append(y)
    tree = Tree.of(ys[0])
    columns = zip(*map(tree.flatten, ys[::-1] if reverse else ys), strict=True)
    return carry, tree.unflatten([np.stack(column) for column in columns])


def _copied(nested: Any) -> Any:
    """Functions get their own arrays, so that writing to one in place means the same traced or not."""
    return map_leaves(copy.copy, nested)


def _require_scalar(x: Tensor, what: str, kinds: str) -> None:
    if np.ndim(x) or dtype_of(x).kind not in kinds:
        wanted = "a whole number" if kinds == "iu" else "one boolean: reduce with np.all or np.any, or use np.where"
        raise refusal(f"{what} is {dtype_of(x)}{list(np.shape(x))}", f"Give {wanted}.")


def _leaves(tree: Tree, returned: Any, what: str) -> list[Tracer]:
    try:
        if len(Tree.of(returned).flatten(returned)) != len(leaves := tree.flatten(returned, what)):
            raise DTensorError(f"{what} is nested differently")
    except DTensorError as error:
        raise refusal(error.problem, "Return the same nesting from every branch, and a carry as it came in.") from None
    return [as_tracer(x) for x in leaves]


def _common_type(arrays: Sequence[Tracer], what: str) -> tuple[TensorType, bool]:
    """The one type of `arrays`, and whether it is weak. Python numbers adopt the dtype of the others."""
    dtype = np.result_type(*map(specimen, arrays))
    first = arrays[0].type
    if any(x.type.with_dtype(first.dtype) is not first or (x.dtype != dtype and not x.weak) for x in arrays):
        types = " and ".join(str(x.type) for x in arrays)
        raise refusal(f"{what} has the types {types}", "Make the shapes agree, and the dtypes too, with .astype.")
    return first.with_dtype(dtype), all(map(is_weak, arrays))


def _branch(index: Tensor, branches: Sequence[Function], operands: Sequence[Any]) -> Any:
    if not isinstance(index, Tracer):
        return _copied(branches[index](*_copied(operands)))
    trace, selector = active(), as_value(index, np.int32)
    blocks, tree, outcomes = [Block() for _ in branches], None, []
    for block, branch in zip(blocks, branches, strict=True):
        with trace.inside(block):
            returned = branch(*_copied(operands))
            tree = tree or Tree.of(returned)
            outcomes.append(_leaves(tree, returned, "a branch's result"))
            block.results = [x.value for x in outcomes[-1]]
    assert tree is not None
    common = [_common_type(arrays, "a result of the branches") for arrays in zip(*outcomes, strict=True)]
    for block in blocks:
        with trace.inside(block):
            block.results = [cast(x, tensor.dtype) for x, (tensor, _) in zip(block.results, common, strict=True)]
    results = trace.region_op("case", [selector], blocks, [tensor for tensor, _ in common])
    return tree.unflatten(_wrapped(results, common))


def _wrapped(values: Iterable[Value], types: Iterable[tuple[TensorType, bool]]) -> list[Any]:
    return [stand_in_for(value, weak) for value, (_, weak) in zip(values, types, strict=False)]


def _loop(
    condition: Function, body: Function, init: Any, outputs: Callable[[Block], list[Value]] | None = None, **attrs: Any
) -> Any:
    """`outputs` may add carries to the traced body, and gives their first values; their last ones are returned too."""
    trace, tree = active(), Tree.of(init)
    first = [as_tracer(x) for x in tree.flatten(init)]
    types = [(x.type, x.weak) for x in first]
    names = dict(trace.names)
    while True:  # a carry that starts as a Python number takes the dtype that the body gives it
        with trace.inside(Block(new_value(tensor) for tensor, _ in types)) as step:
            carries = _wrapped(step.args, types)
            returned = _leaves(tree, body(tree.unflatten(carries)), "the carry that the loop's body returns")
            settled = [
                _common_type(pair, "a carry of the loop")
                for pair in zip(map(as_tracer, carries), returned, strict=True)
            ]
            if settled == types:
                step.results = [as_value(x, tensor.dtype) for x, (tensor, _) in zip(returned, types, strict=True)]
                break
        types, trace.names = settled, dict(names)
    operands = [as_value(x, tensor.dtype) for x, (tensor, _) in zip(first, types, strict=True)]
    operands += outputs(step) if outputs else []
    with trace.inside(Block(new_value(x.type) for x in operands)) as test:
        proceed = condition(tree.unflatten(_wrapped(test.args, types)))
        _require_scalar(proceed, "the loop's condition", "biuf")
        test.results = [as_value(proceed, bool)]
    results = trace.region_op("while", operands, (test, step), [x.type for x in operands], **attrs)
    last = tree.unflatten(_wrapped(results, types))
    return (last, results[len(types) :]) if outputs else last


def _pair(returned: Any) -> Any:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise refusal("the function given to dt.scan does not return a pair", "Return (carry, y); y may be None.")
    return returned


def _scan_length(xs: Any, length: int | None) -> int:
    leading = [np.shape(x)[:1] for x in Tree.of(xs).flatten(xs)] + ([] if length is None else [(length,)])
    if len(set(leading)) != 1 or not leading[0] or leading[0][0] < 0:
        raise refusal(
            f"dt.scan needs one length, but got {[shape[0] if shape else 'a scalar' for shape in leading]}",
            "Give arrays whose first dimensions agree, or `length`.",
        )
    return int(leading[0][0])


class _Scan:
    """A counted loop that slices `xs`, and carries a buffer for each output."""

    def __init__(self, f: Function, xs: Any, count: int, reverse: bool) -> None:
        self.f, self.xs, self.count, self.reverse = f, map_leaves(lift, xs), count, reverse

    def build(self, init: Any) -> tuple[Any, Any]:
        (_, carry), stacks = _loop(
            lambda state: state[0] < self.count, self._step, (np.int32(0), init), self._buffers, trip_count=self.count
        )
        return carry, self.tree.unflatten(map(Tracer, stacks))

    def _step(self, state: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        counter, carry = state
        self.position = as_value(self.count - 1 - counter if self.reverse else counter)
        carry, y = _pair(self.f(carry, map_leaves(self._row, self.xs)))
        self.tree = Tree.of(y)
        self.rows = [insert_dims(as_value(leaf), [0]) for leaf in self.tree.flatten(y)]
        return counter + 1, carry

    def _row(self, x: Tracer) -> Tracer:
        if not self.count:
            return Tracer(active().full(x.shape[1:], 0, x.dtype))
        return Tracer(drop_dims(active().dynamic_slice_dim(x.value, 0, self.position, 1), [0]))

    def _buffers(self, step: Block) -> list[Value]:
        trace = active()
        buffers = [new_value(row.type.with_dim(0, self.count)) for row in self.rows]
        step.args += buffers
        with trace.inside(step):
            filled = [
                trace.dynamic_update_dim(buffer, row, 0, self.position) if self.count else buffer
                for buffer, row in zip(buffers, self.rows, strict=True)
            ]
        step.results = [*step.results, *filled]
        return [trace.full(buffer.shape, 0, buffer.dtype) for buffer in buffers]
