"""Functions, placement and parallel regions in traced code. Outside a trace they are plain Python."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dtensor.frontends.numpy.context import Trace, current, refusal
from dtensor.frontends.numpy.tracing import as_tracer, stand_in_for
from dtensor.ir.ops import Block, Function, Value, new_value
from dtensor.ir.trees import Tree
from layouts import DTensorError, Mesh

Place = Mesh | str | None


@contextlib.contextmanager
def on(place: Place) -> Iterator[None]:
    """Put the ops made inside on a mesh, or on a device by name. Also works as a decorator."""
    trace = current() or Trace()
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(trace.on(place))
        except DTensorError as error:
            raise refusal(error.problem, error.remedy) from None
        yield


def function(
    body: Callable[..., Any] | None = None,
    /,
    *,
    noinline: bool = False,
    must_compile: bool = False,
    partition_boundary: bool = False,
    multi_device: bool = False,
    device: Place = None,
) -> Callable[..., Any]:
    """Trace each call of `body` as a call op, with a function of its own. Also works as a decorator with options.

    Its ops that have no place run on `device`, a mesh or a name. With `multi_device`, those that have a device name
    fill its unset fields from the caller's.
    """
    options = {
        "noinline": noinline,
        "must_compile": must_compile,
        "partition_boundary": partition_boundary,
        "multi_device": multi_device,
    }
    if body is None:
        return functools.partial(function, **options, device=device)

    @functools.wraps(body)
    def call(*args: Any, **kwargs: Any) -> Any:
        trace = current()
        if trace is None:
            return body(*args, **kwargs)
        cluster, trace.cluster, names = trace.cluster, None, len(trace.names)
        try:
            block, tree, weak = _region(trace, lambda: body(*args, **kwargs))
        finally:
            trace.cluster = cluster
        operands = _close(block)
        traced = Function(block, {key: True for key, is_set in options.items() if is_set})
        name = _define(trace, getattr(body, "__name__", "function"), traced, may_share=len(trace.names) == names)
        with on(device):
            return tree.unflatten(map(stand_in_for, trace.call(name, *operands), weak))

    return call


def parallel_execute(*branches: Callable[[], Any], on: Sequence[Place] | None = None) -> tuple[Any, ...]:
    """The results of the branches, which run side by side on disjoint devices: those in `on`, or their operands'."""
    trace = current()
    if trace is None:
        return tuple(branch() for branch in branches)
    trees, weak = [], []

    def traced(branch: Callable[[], Any]) -> list[Value]:
        results, tree, flags = _leaves(branch())
        trees.append(tree)
        weak.extend(flags)
        return results

    try:
        results = trace.parallel_execute([functools.partial(traced, branch) for branch in branches], on)
    except DTensorError as error:
        raise error.at(trace.here()) from None
    stand_ins = map(stand_in_for, results, weak)
    return tuple(tree.unflatten(stand_ins) for tree in trees)


def _leaves(returned: Any) -> tuple[list[Value], Tree, list[bool]]:
    tree = Tree.of(returned)
    leaves = [as_tracer(x) for x in tree.flatten(returned)]
    return [x.value for x in leaves], tree, [x.weak for x in leaves]


def _region(trace: Trace, build: Callable[[], Any]) -> tuple[Block, Tree, list[bool]]:
    with trace.inside(Block()) as block:
        block.results, tree, weak = _leaves(build())
    return block, tree, weak


def _close(block: Block) -> list[Value]:
    """Make arguments of the outer values that `block` uses, and return those values."""
    arguments = {x: new_value(x.type) for x in block.captures()}
    block.args = list(arguments.values())
    for inner in [block, *(region for op in block.walk() for region in op.regions)]:
        inner.results = [arguments.get(x, x) for x in inner.results]
        for op in inner.ops:
            op.operands = [arguments.get(x, x) for x in op.operands]
    return list(arguments)


def _define(trace: Trace, name: str, traced: Function, may_share: bool) -> str:
    """The function's name. Calls that trace to the same ops share one function, unless they name values."""
    key = (name, *traced.attributes, _structure(traced.body, {})) if may_share else traced
    if key not in trace.defined:
        trace.defined[key] = f"{name}_{len(trace.functions)}" if name in trace.functions else name
        trace.functions[trace.defined[key]] = traced
    return trace.defined[key]


def _structure(block: Block, numbers: dict[Value, int]) -> tuple[object, ...]:
    """Equal for blocks that differ only in the identity of their values."""
    entries: list[object] = [tuple(x.type for x in block.args)]
    numbers.update({x: len(numbers) + i for i, x in enumerate(block.args)})
    for op in block.ops:
        regions = tuple(_structure(region, numbers) for region in op.regions)
        entries.append((op.sig, op.location, op.cluster, regions, *(numbers[x] for x in op.operands)))
        numbers.update({x: len(numbers) + i for i, x in enumerate(op.results)})
    return (*entries, *(numbers[x] for x in block.results))
