"""Decides whether a program's in-place ops can be read as plain ones, or need PyTorch's slow functionalisation."""

from __future__ import annotations

import warnings

import torch

from dtensor.frontends.torch.internals import (
    is_mutating,
    is_operator,
    is_transform,
    may_alias,
    names_of,
    nodes_of,
    out_of_place,
)
from layouts import DTensorError

_UPDATE_STATISTICS = ("batch_norm", "instance_norm", "native_batch_norm", "_batch_norm_impl_index")
_INSTANCE_NORM = torch.ops.aten.instance_norm.default  # left whole, it hides its writes from functionalisation


def without_shared_writes(exported: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """A program whose only in-place ops write to tensors that nothing else can see, and with no `vmap`."""
    if not any(_is_shared_write(node) or is_transform(node.target) for node in nodes_of(exported.graph_module)):
        return exported
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            table = {_INSTANCE_NORM: torch.export.default_decompositions()[_INSTANCE_NORM]}
            return exported.run_decompositions(table)
    except Exception as error:
        raise DTensorError(
            f"PyTorch could not remove the program's in-place ops: {str(error).partition(chr(10))[0]}",
            "Write them out of place. A module that updates its buffers, such as a BatchNorm, must have just one name.",
        ) from error


def _is_shared_write(node: torch.fx.Node) -> bool:
    if not is_mutating(node.target):
        keeps_statistics = is_operator(node.target) and names_of(node.target)[1] in _UPDATE_STATISTICS
        return keeps_statistics and node.args[3] is not None and bool(node.args[5])
    written = node.args[0]
    if out_of_place(node.target) is None or not isinstance(written, torch.fx.Node):
        return True
    if _narrows_integers(node):
        return True
    if may_alias(written.target) and not is_mutating(written.target):  # an earlier write is judged on its own
        return True
    return any(user > node or may_alias(user.target) for user in written.users if user is not node)


def _narrows_integers(node: torch.fx.Node) -> bool:
    """PyTorch computes in the wider dtype and then wraps round, while a rule would wrap the operand first."""
    written, *others = [x.meta.get("val") for x in node.all_input_nodes]
    is_wider = any(isinstance(x, torch.Tensor) and x.itemsize > written.itemsize for x in others)
    return is_wider and not written.is_floating_point()
