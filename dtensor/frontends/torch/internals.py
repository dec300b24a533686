"""All that uses PyTorch's private interfaces: op schemas, decompositions, tracing and symbolic sizes."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

Operator = Any
"""One overload of an op, such as `torch.ops.aten.add.Tensor`."""

_MAKES_NEW_TENSOR = {
    "batch_norm", "conv1d", "conv2d", "conv3d", "conv_transpose2d", "group_norm", "layer_norm", "linear", "matmul",
}  # fmt: skip
_MAY_BE_IDLE = {"atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "sum_to_size", "to_dense", "type_as"}


def is_operator(target: object) -> bool:
    return isinstance(target, OpOverload)


@functools.cache
def names_of(op: Operator) -> tuple[str, str]:
    """With and without the overload, as in "add.Tensor" and "add". Only ATen's namespace is left out."""
    full = str(op).removeprefix("aten.")
    return full, full.rpartition(".")[0]


def normalised(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Every positional argument, defaults too, and the keyword-only ones that are given."""
    keywords = dict(kwargs)
    rest = [a for a in op._schema.arguments[len(args) :] if not a.kwarg_only]
    return [*args, *(keywords.pop(a.name, a.default_value) for a in rest)], keywords


@functools.cache
def is_mutating(target: object) -> bool:
    return is_operator(target) and bool(getattr(target, "_schema").is_mutable)  # noqa: B009


def may_alias(target: Any) -> bool:
    """Whether a result may share memory with an argument. The schemas of composite ops do not always say."""
    if not is_operator(target) or any(result.alias_info for result in target._schema.returns):
        return True
    return _is_composite(target) and names_of(target)[1] not in _MAKES_NEW_TENSOR


def may_return_operand(target: Any) -> bool:
    """Whether an op that writes nothing may give back the very tensor that it took."""
    if not is_operator(target) or is_mutating(target):
        return False
    name = names_of(target)[1]
    return name in _MAY_BE_IDLE or "dropout" in name or any(result.alias_info for result in target._schema.returns)


def base_of(node: torch.fx.Node) -> Any:
    """The operand that `node` is a view of, if any. A saved program's examples no longer share their storage.

    An op such as `reshape` decides by its operand, and is run again.
    """
    if node.target is operator.getitem:
        return base_of(node.args[0])
    if not may_return_operand(node.target) or not isinstance(base := node.args[0], torch.fx.Node):
        return None
    if not _is_composite(node.target) or isinstance(node.meta["val"], list | tuple):
        return base
    return base if rerun(node).untyped_storage() is base.meta["val"].untyped_storage() else None


def rerun(node: torch.fx.Node) -> Any:
    """The result of a node's op on the examples of its operands."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    return node.target(*args, **kwargs)


def nodes_of(module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    """Those of the graphs inside it too."""
    return [node for part in module.modules() if isinstance(part, torch.fx.GraphModule) for node in part.graph.nodes]


def is_transform(target: object) -> bool:
    """Whether it is a step of `vmap` or another transform of torch.func."""
    return getattr(target, "__module__", None) == "torch._functorch.predispatch"


def is_wrapped(held: object) -> bool:
    """Whether it is a tensor from inside such a transform, which has no storage."""
    return isinstance(held, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(held)


def is_fake(held: object) -> bool:
    return isinstance(held, FakeTensor)


@functools.cache
def out_of_place(op: Operator) -> Operator | None:
    """The op that returns what `op` writes to its first argument, if it writes nothing else."""
    name, arguments = names_of(op)[1], op._schema.arguments
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None) if name.endswith("_") else None
    if packet is None or torch.Tag.inplace_view in op.tags or any(a.alias_info for a in arguments[1:]):
        return None
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    wanted = [(str(a.type), a.kwarg_only) for a in arguments]
    return next((f for f in overloads if [(str(a.type), a.kwarg_only) for a in f._schema.arguments] == wanted), None)


def _is_composite(op: Operator) -> bool:
    """Whether its only kernel calls other ops."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return (
        torch._C._dispatch_has_kernel(op.name()) and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")
    )


def decomposition(op: Operator) -> Callable[..., Any] | None:
    """A function that computes `op` by other ops when it is traced."""
    found: Callable[..., Any] | None = op if _is_composite(op) else decomposition_table.get(op)
    return found


def traced(function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> torch.fx.GraphModule:
    """The ops that `function` runs on meta tensors, autograd's too, with none of them in place."""
    module = make_fx(function)(*tensors)
    if any(is_mutating(node.target) for node in module.graph.nodes):
        module.graph.eliminate_dead_code()
        module.recompile()
        module = make_fx(torch.func.functionalize(module))(*[x.detach() for x in tensors])
    module.graph.eliminate_dead_code()
    return module


def with_own_graph(exported: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """A program with the same weights, whose graph may be edited."""
    twin = copy.copy(exported)
    twin._graph_module = copy.deepcopy(exported.graph_module)
    return twin


def example_leaves(exported: torch.export.ExportedProgram) -> list[Any]:
    """The flat arguments of the export, or none if the program has dropped them."""
    return tree_leaves(exported.example_inputs) if exported.example_inputs else []


def broken_guard(exported: torch.export.ExportedProgram, leaves: Sequence[Any]) -> str | None:
    """What the export assumed of its dynamic sizes that is false of the flat arguments `leaves`."""
    if not exported._guards_code:
        return None
    twin = copy.copy(exported)
    twin._example_inputs = exported.call_spec.in_spec.unflatten(leaves)  # without examples, module() has no guards
    try:
        twin.module()._guards_fn(*leaves)
    except AssertionError as error:
        return str(error).removeprefix("Guard failed: ")
    return None


def expression_of(size: Any) -> Any:
    """The SymPy expression behind a symbolic number."""
    return size.node.expr
