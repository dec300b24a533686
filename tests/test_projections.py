"""A fused projection is split at its weight, so that its traffic does not grow with the tokens."""

import functools

import numpy as np
import pytest

import dtensor as dt
from dtensor.passes.planning.projections import split_projections

MESH = dt.Mesh({"model": 4})
WIDTH = 16


def qkv(x, w, b):
    q, k, v = np.split(x @ w + b, 3, -1)
    return np.tanh(q) * k + v


def through_a_reshape(x, w, b):
    q, k, v = (x @ w + b).reshape(len(x), 3, 4, -1).transpose(1, 2, 0, 3)
    return q * k + v


def gradients(x, w, b):
    """The parts lie as the heads do, and the weight's gradient as the weight."""
    hidden = dt.relayout(x, dt.Layout([None, "model"], MESH))
    joined = np.concatenate([np.sin(hidden), np.cos(hidden), hidden * 2], -1)
    return dt.relayout(x.T @ joined, dt.Layout([None, "model"], MESH)), joined.sum(0), (joined @ w.T).sum(0)


def in_a_loop(x, w, b):
    return dt.scan(lambda total, rows: (total + qkv(rows, w, b), None), x[:8] * 0, x.reshape(-1, 8, WIDTH))[0]


def partition(function, tokens, spec=(None, "model"), **options):
    rng = np.random.default_rng(0)
    args = [rng.standard_normal(shape) for shape in [(tokens, WIDTH), (WIDTH, 3 * WIDTH), (3 * WIDTH,)]]
    graph = dt.trace(function, *args).annotate("w", dt.Layout(spec, MESH)).annotate("x", dt.Layout([None] * 2, MESH))
    program = dt.partition(graph, **options)
    program.check(*args)
    return program


@pytest.mark.parametrize("function", [qkv, through_a_reshape, in_a_loop])
def test_traffic_does_not_grow_with_tokens(function):
    few, many = (partition(function, tokens).cost.wire_bytes for tokens in (64, 256))
    assert few == many <= WIDTH * 3 * WIDTH * 8 / 4


def test_a_concatenation_into_contractions_is_never_made():
    program = partition(gradients, 256)
    assert all(256 not in collective.op.operands[0].shape for collective in program.collectives)


def test_few_tokens_move_instead_of_the_weight():
    one, two = (partition(qkv, tokens).cost.wire_bytes for tokens in (1, 2))
    assert two == 2 * one < partition(qkv, 64).cost.wire_bytes


def test_nothing_is_split_if_the_fused_dimension_is_whole():
    graph = dt.trace(qkv, np.ones((64, WIDTH)), np.ones((WIDTH, 3 * WIDTH)), np.ones(3 * WIDTH))
    assert split_projections(dt.propagate(graph.annotate("x", dt.Layout(["model", None], MESH)))) is None


def test_a_result_that_is_also_used_whole_is_not_computed_twice():
    def both(x, w, b):
        fused = x @ w
        return fused, functools.reduce(np.multiply, np.split(fused, 3, -1))

    assert partition(both, 64).cost.flops == 2 * 64 * WIDTH * 3 * WIDTH / 4
