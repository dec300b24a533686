"""PyTorch's higher-order ops, whose arguments include graphs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from dtensor.frontends.numpy import Tracer, control

if TYPE_CHECKING:
    from dtensor.frontends.torch.lowering import Lowering

GRAD_MODE = "wrap_with_set_grad_enabled"
BODY_POSITIONS = {GRAD_MODE: 1, "wrap_with_autocast": 4}
"""Ops that run a body in a mode. The mode's settings come before the body, and its operands after."""


def _in_mode(position: int, lowering: Lowering, *args: Any) -> Any:
    """`with_detaches` has said what a grad mode means, and the recorded types say what autocast chose."""
    return lowering.run(args[position], args[position + 1 :])


def _cond(lowering: Lowering, pred: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    if not isinstance(pred, Tracer):
        return lowering.run(if_true if pred else if_false, operands)
    with lowering.region(operands, repeats=False):
        branches = [lambda body=body: lowering.run(body, operands) for body in (if_true, if_false)]
        return control.cond(pred.reshape(()), *branches)


def _while_loop(lowering: Lowering, condition: Any, body: Any, init: Sequence[Any], shared: Sequence[Any]) -> Any:
    with lowering.region([*init, *shared], repeats=True):
        return control.while_loop(
            lambda carry: lowering.run(condition, [*carry, *shared]),
            lambda carry: lowering.run(body, [*carry, *shared]),
            list(init),
        )


def _scan(lowering: Lowering, body: Any, init: Sequence[Any], xs: Sequence[Any], shared: Sequence[Any]) -> Any:
    def step(carry: list[Any], rows: list[Any]) -> tuple[Any, Any]:
        results = lowering.run(body, [*carry, *rows, *shared])
        return results[: len(init)], results[len(init) :]

    with lowering.region([*init, *xs, *shared], repeats=True):
        carry, ys = control.scan(step, list(init), list(xs))
    return [*carry, *ys]


CONTROL_FLOW: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_in_mode, position) for name, position in BODY_POSITIONS.items()},
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda lowering, body, xs, shared: _scan(lowering, body, [], xs, shared),
}
