"""Chains and families of slices, pads and concatenates keep their values, and share one exchange."""

import random

import numpy as np
import pytest

import dtensor as dt
from dtensor.ir.builder import Builder
from dtensor.passes.rewriting.simplify import simplify
from tests.support import random_layout, random_mesh

KINDS = ["pad", "join", "roll", "sum", "reverse", "reverse", "update", "source", "stencil", "spread", "mirror"]


def random_op(rng, builder, values):
    x = rng.choice(values[-3:] + values[:1])
    dim = rng.randrange(x.rank)
    size, kind = x.shape[dim], rng.choice(["slice"] * 3 + KINDS)
    if kind == "slice":
        start = rng.randint(0, min(size - 1, rng.choice([2, 9])))
        return builder.slice_dim(x, dim, start, rng.randint(max(start + 1, size - 3), size), rng.choice([1, 1, 1, 2]))
    if kind == "pad":
        low, high = rng.randint(-min(size - 1, 2), 3), rng.randint(0, 3)
        return builder.pad_dim(x, dim, low, high, rng.choice([0, 0, 7]), rng.choice([0, 0, 0, 1]))
    if kind == "join":
        fits = [y for y in values if y.type.with_dim(dim, 0) is x.type.with_dim(dim, 0)]
        return builder.concatenate(rng.choices([*fits, builder.full(x.shape, 5, x.dtype)], k=rng.randint(2, 3)), dim)
    if kind == "stencil":
        width = rng.randint(0, min(2, size - 1))
        taps = [builder.slice_dim(x, dim, k, size - width + k) for k in rng.choices(range(width + 1), k=2)]
        low = rng.randint(0, width)
        return builder.pad_dim(builder.op("multiply", *taps), dim, low, width - low, 3)
    if kind == "spread":
        terms = [builder.pad_dim(builder.binary("add", x, k), dim, k, 4 - k, rng.choice([0, 0, 1])) for k in range(5)]
        total = builder.op("add", builder.op("add", *rng.choices(terms, k=2)), rng.choice(terms))
        return builder.slice_dim(total, dim, 2, rng.choice([size + 2, 3]))
    if kind == "mirror":
        inner = random_op(rng, builder, [builder.op("reverse", x, dims=(dim,))])
        return builder.op("reverse", builder.op("negate", inner), dims=(dim,))
    cut = rng.randint(0, size)
    head, tail = builder.slice_dim(x, dim, 0, cut), builder.slice_dim(x, dim, cut, size)
    if kind == "roll":
        return builder.concatenate([tail, head], dim)
    if kind == "sum":
        shift = rng.randint(0, 1)
        return builder.op(
            "add", builder.pad_dim(tail, dim, 0, cut), builder.pad_dim(head, dim, size - cut - shift, shift)
        )
    if kind == "reverse":
        return builder.op("reverse", x, dims=(dim,))
    if kind == "update":
        update = builder.op("negate", builder.slice_dim(head, 0, 0, max(head.shape[0] - 1, 0)))
        return builder.op("dynamic_update_slice", x, update, *[builder.constant(rng.randint(0, 3)) for _ in x.shape])
    row = builder.iota([size], 0, x.dtype)
    return rng.choice([builder.iota(x.shape, dim, x.dtype), builder.broadcast(row, x.shape, [dim])])


def test_random_chains_keep_their_values():
    for seed in range(60):
        rng, builder = random.Random(seed), Builder()
        shape = tuple(rng.choice([3, 6, 8, 12]) for _ in range(rng.randint(1, 2)))
        values = [builder.input(name, dt.TensorType(shape, "int32")) for name in "yx"]
        for _ in range(rng.randint(2, 8)):
            values.append(random_op(rng, builder, values))
        graph = builder.finish([values[-1], *rng.sample(values, 3)])
        mesh = random_mesh(rng)
        for name in ("x", "y", "out0"):
            graph.annotate(name, random_layout(rng, mesh, len(shape)))
        inputs = [np.arange(1, np.prod(shape) + 1, dtype="int32").reshape(shape) * sign for sign in (1, -1)]
        simplified = simplify(graph)
        simplified.verify()
        np.testing.assert_equal(simplified.run(*inputs), graph.run(*inputs), f"seed {seed}")
        np.testing.assert_equal(dt.partition(graph).run(*inputs), graph.run(*inputs), f"seed {seed}")


def box_blur(u, mode):
    padded = np.pad(u, 1, mode)
    return sum(padded[i : i + 32, j : j + 32] for i in range(3) for j in range(3))


def cross(u):
    padded = np.pad(u, 1)
    return padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2]


def split_gradient(u):
    return np.pad(u[:16] * 2, ((0, 16), (0, 0))) + np.pad(u[16:] * 3, ((16, 0), (0, 0)))


@pytest.mark.parametrize(
    ("function", "elements"),
    [
        (lambda u: np.roll(u, 3, 0), 3 * 16),
        (lambda u: np.roll(u, 1, 0) + np.roll(u, 2, 0), 2 * 16),
        (cross, 2 * 16 + 8),
        (lambda u: box_blur(u, "constant"), 2 * 16 + 10),
        (lambda u: box_blur(u, "wrap"), 2 * 16 + 2 * 10),
        (lambda u: np.multiply(*np.split(u, 2)), 8 * 16),
        (split_gradient, 2 * 8 * 16),
        (lambda u: u * np.flip(np.arange(32, dtype=u.dtype))[:, None], 0),
    ],
    ids=["roll", "rolls", "cross", "box", "periodic box", "split", "split gradient", "reversed positions"],
)
def test_bytes(function, elements):
    u = np.random.default_rng(0).integers(9, size=(32, 32)).astype("float32")
    layout = dt.Layout(["x", "y"], dt.Mesh({"x": 4, "y": 2}))
    program = dt.partition(dt.trace(function, u).annotate("u", layout).annotate("out0", layout))
    np.testing.assert_array_equal(program.run(u), function(u))
    assert program.cost.wire_bytes <= elements * u.itemsize


@pytest.mark.parametrize(
    "step",
    [
        lambda b, x: b.op("add", b.pad_dim(x, 0, 1, 0), b.pad_dim(x, 0, 0, 1)),
        lambda b, x: b.concatenate([x, b.op("negate", b.slice_dim(x, 0, 0, 1))], 0),
        lambda b, x: b.op("reverse", b.op("negate", x), dims=(0,)),
        lambda b, x: b.concatenate([b.slice_dim(x, 0, 3, 8), b.slice_dim(x, 0, 0, 3)], 0),
    ],
    ids=["sums of pads", "appends", "flips", "rolls"],
)
def test_long_chains_neither_recurse_nor_grow(step):
    builder = Builder()
    x = builder.input("x", dt.TensorType([8], "int32"))
    for _ in range(600):
        x = step(builder, x)
    graph = builder.finish(builder.slice_dim(x, 0, x.shape[0] // 2, x.shape[0] // 2 + 2))
    simplified, array = simplify(graph), np.arange(8, dtype="int32")
    assert len(simplified.ops) <= len(graph.ops) + 4
    np.testing.assert_array_equal(simplified.run(array), graph.run(array))
