"""Reverse-mode differentiation around a partitioned function.

A gradient that JAX knows to be zero stays None throughout. As an array, it would make NaN of an infinite derivative.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

Arrays = Sequence[Any]  # with None for each that takes no part


def differentiable(run: Callable[..., Any], pull: Callable[[Arrays, Arrays, Arrays], Arrays]) -> Any:
    """`run`, whose gradients `pull` computes as `pullback` does."""

    def forward(*primals: Any) -> Any:
        varied = [x.value if x.perturbed and _is_inexact(x.value) else None for x in primals]
        fixed = [x.value if y is None else None for x, y in zip(primals, varied, strict=True)]
        return wrapped(*(x.value for x in primals)), (varied, fixed)

    def backward(primals: tuple[Arrays, Arrays], cotangents: Arrays) -> tuple[Any, ...]:
        given = [None if isinstance(x, SymbolicZero) or not _is_inexact(x) else x for x in cotangents]
        return tuple(map(_typed_as, pull(*primals, given), primals[0]))

    wrapped = jax.custom_vjp(lambda *arrays: run(*arrays))
    wrapped.defvjp(forward, backward, symbolic_zeros=True)
    return wrapped


def pullback(function: Callable[..., Any], varied: Arrays, fixed: Arrays, cotangents: Arrays) -> Arrays:
    """The gradients of the `varied` arguments. It recomputes what it needs."""
    reached: set[int] = set()

    def used(varied: Arrays) -> Arrays:
        arguments = [
            y if x is None else _watched(x, functools.partial(reached.add, i))
            for i, (x, y) in enumerate(zip(varied, fixed, strict=True))
        ]
        return [None if given is None else y for y, given in zip(function(*arguments), cotangents, strict=True)]

    results, pull = jax.vjp(used, varied)
    (gradients,) = pull(list(map(_typed_as, cotangents, results)))
    return [x if i in reached else None for i, x in enumerate(gradients)]


def _watched(x: Any, report: Callable[[], None]) -> Any:
    """`x`. JAX runs a backward rule only if a gradient arrives, and this one reports that."""

    def backward(_: None, gradient: Any) -> tuple[Any]:
        report()
        return (gradient,)

    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), backward)
    return same(x)


def _typed_as(gradient: Any, x: Any) -> Any:
    """JAX wants a gradient to have the explicit sharding of its array."""
    if gradient is None or (own := jax.typeof(gradient).sharding).spec == (spec := jax.typeof(x).sharding.spec):
        return gradient
    return jax.reshard(gradient, own.update(spec=spec))


def _is_inexact(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))
