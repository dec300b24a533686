"""The border of an ExportedProgram: its arguments, weights, buffers and results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind

from dtensor import random
from dtensor.frontends.numpy import Trace, Tracer, active, as_value, map_leaves
from dtensor.frontends.numpy.context import untraced
from dtensor.frontends.numpy.operands import Tensor
from dtensor.frontends.torch.gradients import Differentiation
from dtensor.frontends.torch.internals import broken_guard, example_leaves, is_fake, is_wrapped, nodes_of
from dtensor.frontends.torch.lowering import Lowering
from dtensor.frontends.torch.mutation import without_shared_writes
from dtensor.frontends.torch.no_grad import with_detaches
from dtensor.frontends.torch.sizes import Sizes, solve_sizes
from dtensor.frontends.torch.tensors import MissingWeight, as_numpy, meta_tensor
from dtensor.ir.graph import Graph
from dtensor.ir.trees import Tree
from dtensor.variable import Variable
from layouts import DTensorError, Mesh
from layouts.types import kind_of

RANDOM_KEY = "random_key"
_HELD = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_WITH_STATUS = (torch.ops.aten.linalg_cholesky_ex.default, torch.ops.aten.linalg_inv_ex.default)
_WRITES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def import_program(
    exported: Any, shapes: Mapping[str, Sequence[int]], gradients: bool, seed: int, mesh: Mesh | None
) -> Graph:
    if not isinstance(exported, torch.export.ExportedProgram):
        raise DTensorError(
            f"dt.from_torch takes an ExportedProgram, not a {type(exported).__name__}",
            "Pass torch.export.export(model, example_arguments).",
        )
    if lost := [name for name, x in exported.constants.items() if is_fake(x) or is_wrapped(x)]:
        raise DTensorError(
            f"the export has lost the data of {lost[0]}",
            "Write .detach() in place of .data, and torch.autograd.grad in place of torch.func's derivatives.",
        )
    original, exported = exported, without_shared_writes(with_detaches(exported) if gradients else exported)
    nodes = exported.graph.find_nodes(op="placeholder")
    specs = dict(zip(nodes, exported.graph_signature.input_specs, strict=True))
    user_nodes = [node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT]
    arguments = _arguments(exported, user_nodes)
    tree = Tree.of(arguments)
    named = dict(zip(tree.paths(), tree.flatten(arguments), strict=True))
    sizes = solve_sizes({name: node.meta["val"] for name, node in named.items()}, shapes, exported.range_constraints)
    _require_distinct(original, dict(zip(named.values(), named, strict=True)), user_nodes)
    _require_unread_status(exported.graph_module)
    _require_guards(original, sizes, {node: specs[node] for node in user_nodes})
    with Trace("forward", mesh, find_lines=False).activate() as trace:
        inputs = {node: Tracer(trace.input(name, sizes.types(node.meta["val"]))) for name, node in named.items()}
        weights = _Weights(exported, sizes)
        for node, spec in specs.items():
            if node not in inputs:
                is_held = spec.kind in _HELD
                inputs[node] = weights.add(spec.target, bool(node.users)) if is_held else _fixed_argument(node, spec)
        keys = _Keys(seed)
        trained = weights.trained if gradients else {}
        lowering = Differentiation(sizes, keys.read, trained.values()) if gradients else Lowering(sizes, keys.read, {})
        flat = lowering.run(exported.graph_module, [inputs[node] for node in nodes])
        lowering.require_complete()
        outputs = list(zip(flat, exported.graph_signature.output_specs, strict=True))
        for value, spec in outputs:
            if spec.kind in _WRITES:
                weights.variables[spec.target].assign(value)
        keys.advance()
        returned = [value for value, spec in outputs if spec.kind is OutputKind.USER_OUTPUT]
        results = map_leaves(as_value, _nested(exported.call_spec.out_spec, iter(returned)))
        if isinstance(lowering, Differentiation):
            first = len(Tree.of(results).flatten(results))
            trace.same_layout += [(name, f"out{i}") for i, name in enumerate(trained, first)]
            results = results, dict(zip(trained, lowering.gradients(_loss(returned), [*trained.values()]), strict=True))
        return trace.finish(results, Tree("tuple", tree.children))


def _arguments(exported: Any, nodes: list[torch.fx.Node]) -> dict[str, Any]:
    """The arguments that hold tensors, by name. Keyword arguments follow the others, in their order at export."""
    leaves = (node if isinstance(node.meta.get("val"), torch.Tensor) else None for node in nodes)
    args, kwargs = _nested(exported.call_spec.in_spec, leaves)
    names = exported.module_call_graph[0].signature.forward_arg_names or [f"arg{i}" for i in range(len(args))]
    given = dict(zip(names, args, strict=False)) | kwargs
    return {name: nested for name, nested in given.items() if Tree.of(nested).flatten(nested)}


def _require_distinct(exported: Any, names: Mapping[torch.fx.Node, str], nodes: Sequence[torch.fx.Node]) -> None:
    first: dict[int, torch.fx.Node] = {}
    for node, example in zip(nodes, example_leaves(exported), strict=False):
        twin = first.setdefault(id(example), node)
        if node in names and bool(node.users) != bool(twin.users):
            raise DTensorError(
                f"{names[twin]} and {names[node]} were one tensor at export, so the program reads one for both",
                "Export with a separate tensor for each, such as x and x.clone().",
            )


def _require_guards(exported: Any, sizes: Sizes, specs: Mapping[torch.fx.Node, Any]) -> None:
    """Export follows Python's branches on dynamic sizes, so its program serves only sizes that take the same ones."""
    types = {node: sizes.types(node.meta.get("val")) for node in specs}
    leaves = [meta_tensor(t) if t else _fixed_argument(node, specs[node]) for node, t in types.items()]
    if guard := broken_guard(exported, leaves):
        raise DTensorError(
            f"the shapes break a condition of the export: {guard}", "Give other shapes, or export with these."
        )


def _require_unread_status(module: torch.fx.GraphModule) -> None:
    for node in nodes_of(module):
        if node.target in _WITH_STATUS:
            readers = {reader.target for item in node.users if item.args[1] == 1 for reader in item.users}
            if readers - {torch.ops.aten._linalg_check_errors.default}:
                raise DTensorError(
                    f"the program reads the info of {node.target}, which is not computed here",
                    "Test the result with isfinite instead.",
                )


def _nested(spec: Any, leaves: Iterator[Any]) -> Any:
    """`leaves` nested as PyTorch's `spec` says. A class with named fields, such as a ModelOutput, becomes a dict."""
    if spec.is_leaf():
        return next(leaves)
    items, keys = [_nested(child, leaves) for child in spec.children()], spec.context
    if hasattr(keys, "_fields"):
        return keys(*items)
    if isinstance(keys, list) and keys and isinstance(keys[0], list):  # a dataclass also lists its absent fields
        keys = keys[0]
    if isinstance(keys, list) and len(keys) == len(items):
        return dict(zip(keys, items, strict=True))
    return items if spec.type is list else tuple(items)


def _fixed_argument(node: torch.fx.Node, spec: Any) -> Any:
    """A number, a flag or a string, whose value the export has built in."""
    if not hasattr(spec.arg, "value"):
        raise DTensorError(f"the input {node.name} is not a tensor", "Make it one, or leave it static in the export.")
    return spec.arg.value


def _loss(returned: Sequence[Any]) -> Tracer:
    first = next((x for x in returned if isinstance(x, Tracer)), None)
    if first is None or first.size != 1 or kind_of(first.dtype) != "f":
        raise DTensorError(
            f"gradients need a scalar loss as the first result, not {first if first is None else first.type}",
            "Export a module whose forward returns its loss first.",
        )
    return first


class _Weights:
    """Makes an input of each tensor that the program holds, and a variable of each that it writes."""

    def __init__(self, exported: Any, sizes: Sizes) -> None:
        self.tensors, self.sizes = {**exported.constants, **exported.state_dict}, sizes
        specs = exported.graph_signature.output_specs
        self.written = {_identity(self.tensors[spec.target]) for spec in specs if spec.kind in _WRITES}
        self.first: dict[object, tuple[str, Tracer]] = {}
        self.used: set[object] = set()
        self.variables: dict[str, Variable] = {}
        self.trained: dict[str, Tracer] = {}

    def add(self, name: str, is_used: bool) -> Tracer:
        """Tied weights are one input, which answers to each of their names."""
        tensor = self.tensors[name]
        identity = _identity(tensor)
        is_read_twice = is_used and identity in self.used
        if is_used:
            self.used.add(identity)
        if identity not in self.first:
            return self._train(name, self._add_first(name, identity))
        twin, value = self.first[identity]
        active().label(active().names[twin], name)
        if twin in self.variables:
            self.variables[name] = self.variables[twin]
        # Two parameters on one memory each have a gradient. Of truly tied ones, export reads just one.
        other = self.tensors[twin]
        is_apart = tensor is not other and (is_read_twice or tensor.requires_grad != other.requires_grad)
        return self._train(name, Tracer(value.value)) if is_apart else value

    def _add_first(self, name: str, identity: object) -> Tracer:
        trace, tensor = active(), self.tensors[name]
        if identity in self.written:
            self.variables[name] = _variable(
                name, self.sizes.types(tensor), None if tensor.is_meta else as_numpy(tensor)
            )
            value: Tracer = self.variables[name].read()
        else:
            value = Tracer(trace.input(name, self.sizes.types(tensor)))
            trace.bound[name] = MissingWeight(name) if tensor.is_meta else as_numpy(tensor)
        self.first[identity] = name, value
        return value

    def _train(self, name: str, value: Tracer) -> Tracer:
        tensor = self.tensors[name]
        if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad:
            self.trained[name] = value
        return value


def _identity(tensor: torch.Tensor) -> object:
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _variable(name: str, tensor: Any, contents: Any) -> Variable:
    """A variable that outlives the trace."""
    with untraced():
        return Variable(tensor.shape, tensor.dtype, name=name) if contents is None else Variable.of(contents, name=name)


class _Keys:
    """The key of the random numbers is a variable, so that each run draws new ones. It exists only if it is used."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.variable: Variable | None = None

    def read(self) -> Tensor:
        if self.variable is None:
            with untraced():
                key = random.key(np.int64(self.seed))
            self.variable = _variable(RANDOM_KEY, key, key)
        return self.variable.read()

    def advance(self) -> None:
        if self.variable is not None:
            self.variable.assign(random.fold_in(self.variable.read(), 0))
