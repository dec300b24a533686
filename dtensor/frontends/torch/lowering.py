"""Walks an fx graph, and lowers each op by our own rule or else through PyTorch's decomposition of it.

Either is worked out once for each distinct call, so a deep model costs little more than one of its layers.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from dtensor import random
from dtensor.frontends.numpy import Trace, Tracer, active, as_value
from dtensor.frontends.numpy.operands import PYTHON_TYPES, Tensor
from dtensor.frontends.torch import internals
from dtensor.frontends.torch.autocast import autocast_dtype, is_castable
from dtensor.frontends.torch.calls import Call, Unsupported
from dtensor.frontends.torch.control import CONTROL_FLOW
from dtensor.frontends.torch.restated import restatement
from dtensor.frontends.torch.rules import Rule, find_rule
from dtensor.frontends.torch.sizes import SYMBOLIC, DataDependent, Sizes
from dtensor.frontends.torch.stamps import Renaming, Stamp
from dtensor.frontends.torch.tensors import as_numpy, meta_tensor, torch_dtype
from dtensor.ir.ops import Location, Value
from layouts import DTensorError, TensorType
from layouts.types import kind_of

KEY = TensorType((2,), np.uint32)
_UNKNOWN = object()  # the result of an op that could not be lowered, and whose shape depends on the data
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TORCH_FOLDER = torch.__path__[0]
_ON_NUMBERS: dict[Any, Callable[..., Tensor]] = {
    torch.sym_max: np.maximum, torch.sym_min: np.minimum, torch.sym_ite: np.where,
    torch.sym_float: lambda x: x.astype(float),
}  # fmt: skip
_CHECKS_OF_DATA = {"_assert_async", "_assert_tensor_metadata", "_linalg_check_errors", "sym_constrain_range_for_size"}


class Lowering:
    """Adds ops to the active trace. `base_key` gives the key that random ops draw from, when the first needs it."""

    def __init__(self, sizes: Sizes, base_key: Callable[[], Tensor], stamps: dict[Call, Stamp | Unsupported]) -> None:
        self.sizes, self.base_key, self.stamps = sizes, base_key, stamps
        self.missing: dict[str, list[Location | None]] = defaultdict(list)
        self.draws = 0

    def run(self, module: torch.fx.GraphModule, operands: Sequence[Any]) -> Any:
        trace, given, known = active(), iter(operands), dict[torch.fx.Node, Any]()

        def read(x: Any) -> Any:
            if isinstance(x, torch.fx.Node):
                return known[x]
            return [read(item) for item in x] if isinstance(x, list | tuple) else x

        for node in module.graph.nodes:
            if node.op == "placeholder":
                known[node] = next(given)
            elif node.op == "get_attr":
                known[node] = _attribute(module, node.target)
            elif node.op == "output":
                return read(node.args[0])
            else:
                trace.location = _location(node) or trace.location
                try:
                    if any(known[x] is _UNKNOWN for x in node.all_input_nodes):
                        known[node] = self._skip(node)
                    else:
                        known[node] = self._node(node, read(node.args), {k: read(x) for k, x in node.kwargs.items()})
                except Unsupported as error:
                    self.missing[f"{node.target}{f' ({error})' if error.args else ''}"].append(trace.location)
                    known[node] = self._stand_in(node)

    def _node(self, node: torch.fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        op, example = node.target, node.meta.get("val")
        if op is operator.getitem:
            return args[0][args[1]]
        is_number = isinstance(example, (*SYMBOLIC, int, float))
        try:
            if is_number:
                return self.sizes.number(example)
            out = self.sizes.types(example)
        except DataDependent:
            if is_number and any(isinstance(x, Tracer) for x in args):
                return _number_from_data(op, args)
            raise Unsupported("the data decides its size") from None
        if not internals.is_operator(op):
            if op.__name__ not in CONTROL_FLOW:
                raise Unsupported
            return CONTROL_FLOW[op.__name__](self, *args, **kwargs)
        name = internals.names_of(op)[1]
        if name == "_assert_scalar" and args[0] is False:
            raise DTensorError(f"the shapes break a condition of the export: {args[1]}", "Give other shapes.")
        if name == "_assert_scalar" or name in _CHECKS_OF_DATA:
            return None
        if name.startswith("as_strided") and not _is_plain_memory(node.args[0]):
            raise Unsupported("of a view")
        if isinstance(out, tuple) and any(isinstance(t, tuple) for t in out):
            raise Unsupported("it gives a list among its results")
        if not internals.is_mutating(op):
            results = self.call(*self._autocast(*Call.of(op, args, kwargs, out)))
        elif pure := internals.out_of_place(op):
            results = self.call(*Call.of(pure, args, kwargs, out))
        else:
            raise Unsupported
        return results if isinstance(out, tuple) else results[0]

    def _autocast(self, call: Call, tensors: list[Tracer]) -> tuple[Call, list[Tracer]]:
        """With the casts that autocast makes, which the export leaves out."""
        if (dtype := autocast_dtype(call, [x.type for x in tensors])) is None:
            return call, tensors

        def cast(x: Tracer) -> Tracer | None:
            out = TensorType(x.shape, dtype)
            to = Call.of(torch.ops.aten._to_copy.default, [x], {"dtype": torch_dtype(dtype)}, out)
            return self.call(*to)[0] if is_castable(x.type, dtype) else x

        return Call.of(call.op, *call.arguments(map(cast, tensors)), call.out)

    def call(self, call: Call, tensors: list[Tracer]) -> list[Tracer | None]:
        rule = find_rule(call.op)
        if rule and rule.looks_back:
            return _tracers(_fitted(call, self._by_rule(rule, call, tensors)))
        return self.apply(self.stamp(call, [x.type for x in tensors]), tensors, {})

    def stamp(self, call: Call, types: list[TensorType]) -> Stamp:
        if call not in self.stamps:
            self.stamps[call] = Unsupported()  # what a decomposition finds if it leads back to the same call
            try:
                self.stamps[call] = self._record(call, types)
            except Unsupported as error:
                self.stamps[call] = error
        if isinstance(stamp := self.stamps[call], Unsupported):
            raise Unsupported(*stamp.args)
        return stamp

    def apply(self, stamp: Stamp, tensors: Sequence[Tracer], renaming: Renaming) -> list[Tracer | None]:
        """The last input of a call's stamp is its key, or None if it draws no random numbers."""
        key = stamp.inputs[-1] and self.next_key().value
        return _tracers(stamp.apply(active(), [*[x.value for x in tensors], key], renaming))

    @contextlib.contextmanager
    def region(self, operands: Sequence[Any], repeats: bool) -> Iterator[None]:
        """Around the lowering of a branch or a loop on `operands`."""
        draws = self.draws
        yield
        if repeats and self.draws > draws:
            raise Unsupported("it draws random numbers in a loop")

    def next_key(self) -> Tensor:
        self.draws += 1
        return random.fold_in(self.base_key(), self.draws)

    def _record(self, call: Call, types: list[TensorType]) -> Stamp:
        def lower(inner: Lowering, tensors: list[Tracer]) -> list[Value | None]:
            rule = find_rule(call.op)
            results = inner._by_rule(rule, call, tensors) if rule else [NotImplemented]
            if results and results[0] is NotImplemented:
                results = inner.run_nested(decomposed(call, types), tensors)
            return _fitted(call, results)

        return self.record(types, lower)

    def record(
        self, types: Sequence[TensorType], lower: Callable[[Lowering, list[Tracer]], Sequence[Value | None]]
    ) -> Stamp:
        with Trace(find_lines=False).activate() as trace:
            *inputs, key = [trace.input(f"x{i}", t) for i, t in enumerate([*types, KEY])]
            inner = Lowering(Sizes(), functools.partial(Tracer, key), self.stamps)
            try:
                results = lower(inner, list(map(Tracer, inputs)))
            except DTensorError as error:
                raise Unsupported(error.problem) from error
            except (TypeError, ValueError) as error:
                raise Unsupported(f"with these arguments: {error}") from error
        return Stamp.of([*inputs, key if inner.draws else None], trace.body.ops, results)

    def _by_rule(self, rule: Rule, call: Call, tensors: list[Tracer]) -> list[Tensor]:
        leading = (call.out, self.next_key()) if rule.is_random else (call.out,)
        return call.run(functools.partial(rule, *leading), tensors)

    def run_nested(self, module: torch.fx.GraphModule, operands: Sequence[Tracer]) -> list[Tensor]:
        """Lower what one call stands for. If any part is missing, so is the call."""
        results: list[Tensor] = self.run(module, operands)
        if self.missing:
            raise Unsupported(f"it needs {', '.join(self.missing)}")
        return results

    def _stand_in(self, node: torch.fx.Node) -> Any:
        """Zeros for an op that failed, so that the walk goes on and finds the other missing ops."""
        try:
            out = self.sizes.types(node.meta.get("val"))
        except DataDependent:
            return _UNKNOWN
        return _UNKNOWN if out is None else _zeros(out)

    def _skip(self, node: torch.fx.Node) -> Any:
        """An op that follows one of unknown shape can be judged only by its name."""
        op, makes_tensor = node.target, isinstance(node.meta.get("val"), torch.Tensor)
        if makes_tensor and internals.is_operator(op) and not find_rule(op) and not _decomposition(op):
            raise Unsupported
        return self._stand_in(node)

    def require_complete(self) -> None:
        if self.missing:
            lines = [f"\n  {op}: {_places(places)}" for op, places in self.missing.items()]
            raise DTensorError(
                f"the program has ops that cannot be imported:{''.join(lines)}",
                "Write those modules with other ops, and with shapes that do not depend on the data.",
            )


def traced(function: Callable[..., Any], examples: Sequence[torch.Tensor]) -> torch.fx.GraphModule:
    try:
        return internals.traced(function, examples)
    except Exception as error:  # PyTorch raises many types
        raise Unsupported(str(error).partition("\n")[0]) from error


def _decomposition(op: internals.Operator) -> Callable[..., Any] | None:
    return restatement(op) or internals.decomposition(op)


def decomposed(call: Call, types: Sequence[TensorType]) -> torch.fx.GraphModule:
    if (function := _decomposition(call.op)) is None:
        raise Unsupported
    return traced(lambda *tensors: call.run(function, tensors), list(map(meta_tensor, types)))


def _zeros(out: Any) -> Any:
    return list(map(_zeros, out)) if isinstance(out, tuple) else out and Tracer(active().full(out.shape, 0, out.dtype))


def _tracers(values: Sequence[Value | None]) -> list[Tracer | None]:
    return [Tracer(x) if x else None for x in values]


def _fitted(call: Call, results: Sequence[Tensor]) -> list[Value | None]:
    """`results` in the dtypes that PyTorch gives them. A shape that differs is a fault, not to be passed on."""
    values = [None if t is None or x is None else as_value(x, t.dtype) for x, t in zip(results, call.outs, strict=True)]
    for x, t in zip(values, call.outs, strict=True):
        if x and x.type is not t:
            raise Unsupported(f"it gives {x.type} here and {t} in PyTorch")
    return values


def _number_from_data(op: Any, args: Sequence[Any]) -> Tensor:
    """What `.item()` gives, and Python's arithmetic on that, stays a tensor of rank 0."""
    if op in vars(operator).values():
        return op(*args)
    if op in _ON_NUMBERS:
        return _ON_NUMBERS[op](*args)
    if internals.is_operator(op) and internals.names_of(op)[1] in ("item", "_local_scalar_dense"):
        return args[0].reshape(()).astype(PYTHON_TYPES.get(kind_of(args[0].dtype), bool))
    raise Unsupported("of a number that the data decides")


def _attribute(module: torch.fx.GraphModule, path: str) -> Any:
    held = operator.attrgetter(path)(module)
    if not isinstance(held, torch.Tensor):
        return held
    if held.is_meta:
        raise DTensorError(f"the constant {path} is on the meta device", "Register it as a buffer.")
    return Tracer(as_value(as_numpy(held)))


def _is_plain_memory(node: torch.fx.Node) -> bool:
    """Whether the tensor's elements, in order, are all of its storage."""
    example = node.meta["val"]
    while (node := internals.base_of(node)) is not None:
        if node.meta["val"].numel() != example.numel():
            return False
    return bool(example.is_contiguous() and example.untyped_storage().nbytes() == example.numel() * example.itemsize)


def _location(node: torch.fx.Node) -> Location | None:
    stack, modules = node.meta.get("stack_trace"), node.meta.get("nn_module_stack")
    if not stack:
        return None
    path = next(reversed(modules.values()))[0] if modules else ""
    return Location(*_innermost_line(stack), _scope(path))


@functools.lru_cache(4096)
def _innermost_line(stack: str) -> tuple[str, int]:
    """The last line of the model's own code, or else of PyTorch's layers."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(stack)] or [("", 0)]
    return next((frame for frame in reversed(frames) if not frame[0].startswith(_TORCH_FOLDER)), frames[-1])


@functools.lru_cache(4096)
def _scope(path: str) -> str:
    """An index stays with its list: "h.0.mlp" is "h.0/mlp"."""
    return re.sub(r"\.(?!\d+(\.|$))", "/", path)


def _places(places: Sequence[Location | None], limit: int = 3) -> str:
    modules = list(dict.fromkeys((place.scope.replace("/", ".") if place else "") or "forward" for place in places))
    more = f" and {len(modules) - limit} more" if len(modules) > limit else ""
    return f"in {', '.join(modules[:limit])}{more}{f', at {places[0]}' if places[0] else ''}"
