"""Restates `no_grad` regions as `detach` ops, which PyTorch's functionalisation keeps where it drops the regions."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from dtensor.frontends.torch.internals import is_mutating, may_return_operand, with_own_graph
from layouts import DTensorError

_DETACH, _DETACH_IN_PLACE = torch.ops.aten.detach.default, torch.ops.aten.detach_.default
_GRAD_MODE = "wrap_with_set_grad_enabled"
_BODY_POSITIONS = {_GRAD_MODE: 1, "wrap_with_autocast": 4}


def with_detaches(exported: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    if any(_stops_gradients(node) or node.target is _DETACH_IN_PLACE for node in _nodes(exported.graph_module)):
        exported = with_own_graph(exported)
    module, weights = exported.graph_module, exported.state_dict
    regions = [_body(node) for node in _nodes(module) if _stops_gradients(node)]
    for node in _nodes(module):
        if node.target is _DETACH_IN_PLACE:  # export has given its result to all later users
            node.target = _DETACH
            node.graph.owning_module.recompile()
    for body in regions:
        _drop_idle_ops(body)
    if any(is_mutating(node.target) for node in _nodes(module)):
        held = [weights.get(spec.target) for spec in exported.graph_signature.input_specs]
        _Writes().check(module, [x is not None and x.requires_grad for x in held], records=True)
    for body in regions:
        _detach_operands(body)
    return exported


def _nodes(module: GraphModule) -> list[Node]:
    return [node for part in module.modules() if isinstance(part, GraphModule) for node in part.graph.nodes]


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "")


def _stops_gradients(node: Node) -> bool:
    return _name(node) == _GRAD_MODE and not node.args[0]


def _body(node: Node) -> GraphModule:
    return getattr(node.graph.owning_module, node.args[_BODY_POSITIONS[_name(node)]].target)


def _memory(node: Any) -> object:
    example = node.meta.get("val") if isinstance(node, Node) else None
    return example.untyped_storage() if isinstance(example, torch.Tensor) else None


def _operands(node: Node) -> Sequence[Any]:
    return list(node.args[_BODY_POSITIONS[_name(node)] + 1 :])


def _drop_idle_ops(body: GraphModule) -> None:
    """An op such as `x.float()` may return `x` itself, and export then gives its result to the later users of `x`."""
    for node in body.graph.nodes:
        same = _operands_returned(node)
        if isinstance(same, Node):
            node.replace_all_uses_with(same)
        elif same:
            for item in [item for item in node.users if same[item.args[1]]]:
                item.replace_all_uses_with(same[item.args[1]])


def _operands_returned(node: Node) -> Node | list[Node | None] | None:
    """For the result, or for each of several, the operand that it is."""
    if _name(node) in _BODY_POSITIONS:
        _drop_idle_ops(body := _body(node))
        given = dict(zip(body.graph.find_nodes(op="placeholder"), _operands(node), strict=True))
        return list(map(given.get, body.graph.output_node().args[0]))
    if not may_return_operand(node.target):
        return None
    args, kwargs = map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    results, given = node.target(*args, **kwargs), {id(x.meta["val"]): x for x in node.all_input_nodes}
    return [given.get(id(x)) for x in results] if isinstance(results, list | tuple) else given.get(id(results))


def _detach_operands(body: GraphModule) -> None:
    operands = body.graph.find_nodes(op="placeholder")
    for x in [x for x in operands if _memory(x) is not None]:
        with body.graph.inserting_after(operands[-1]):
            detached = body.graph.call_function(_DETACH, (x,))
        detached.meta = x.meta | {"val": x.meta["val"].detach()}
        x.replace_all_uses_with(detached, lambda user, new=detached: user is not new and user.op != "output")
    for part in body.modules():
        part.recompile()


def _read_by(node: Node) -> list[Node]:
    """The operands whose elements matter, and not just their shape or dtype."""
    name = _name(node).partition(".")[0]
    if name.endswith("_like") or name.startswith("new_"):
        return []
    return list(node.all_input_nodes[: 1 if name.endswith("_as") or name == "to" else None])


class _Writes:
    """Refuses a write that autograd does not see to a tensor that it tracks. No pure op changes just the value."""

    def __init__(self) -> None:
        self.unseen: set[object] = set()  # the memory that such writes have reached
        self.detached: set[object] = set()  # functionalisation would detach whatever is written there

    def check(self, module: GraphModule, operands: Sequence[Any], records: bool) -> Any:
        """Takes which operands autograd tracks, and gives which results."""
        given, tracked = iter(operands), dict[Node, Any]()
        for node in module.graph.nodes:
            if node.op == "placeholder":
                tracked[node] = next(given)
            elif node.op == "output":
                return map_arg(node.args[0], tracked.get)
            elif _name(node) in _BODY_POSITIONS:
                flags = list(map(tracked.get, _operands(node)))
                tracked[node] = self.check(_body(node), flags, node.args[0] if _name(node) == _GRAD_MODE else records)
            elif node.target is operator.getitem and not isinstance(tracked[node.args[0]], bool):
                tracked[node] = tracked[node.args[0]][node.args[1]]
            else:
                tracked[node] = self._follow(node, [x for x in _read_by(node) if tracked[x]], records)

    def _follow(self, node: Node, tracked: list[Node], records: bool) -> bool:
        written = node.args[0] if is_mutating(node.target) else None
        passes = records and bool(tracked) and node.target is not _DETACH
        if (passes and not self.unseen.isdisjoint(map(_memory, tracked))) or (written in tracked and not records):
            raise DTensorError(
                f"at {node.name}, a tensor that needs a gradient is changed under no_grad or through detach",
                "Change parameters outside forward. For an activation, write x + (new - x).detach().",
            )
        if passes and written is not None and written not in tracked and _memory(written) in self.detached:
            raise DTensorError(
                f"{node.name} writes a tensor that needs a gradient into a detached one",
                "Call .clone() on the detached tensor first.",
            )
        if node.target is _DETACH or (not records and getattr(written, "op", "") == "placeholder"):
            self.detached.add(_memory(node))
        if not passes and _memory(written) is not None:
            self.unseen.add(_memory(written))
        elif passes:
            self.unseen.discard(_memory(written))  # its history starts here
        example = node.meta.get("val")
        return passes and (_memory(node) is None or example.is_floating_point() or example.is_complex())
