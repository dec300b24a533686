"""Cases for the window and scan ops, each with jax.lax or NumPy as its reference."""

import functools

import numpy as np

from expanders.core.body import Body
from expanders.windows.geometry import Span
from tests.op_table import Case

F32 = np.dtype("float32")


def whole_numbers(seed, *shape):
    """Small, so that sums are exact and ties are common."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(F32)


def comparison(direction):
    return Body.build((F32, F32), lambda emit, a, b: [emit.compare(direction, a, b)])


def random_span(rng, longest=14, dilations=(1, 1, 2, 3)):
    while True:
        window = rng.choice([1, 2, 3, 3, 4, rng.randint(1, longest)])
        low, high = (rng.choice([0, 0, 1, window // 2, rng.randint(-3, 6)]) for _ in range(2))
        steps = rng.choice(dilations), rng.choice([*dilations, dilations[-1] ** 2])
        span = Span(rng.randint(1, longest), window, rng.choice([1, 1, 2, 3, 5]), low, high, *steps)
        if span.outputs and span.extent + min(low, 0) + min(high, 0) > 0:
            return span


def _columns(spans):
    sizes, window, strides, lows, highs, base, taps = list(zip(*spans, strict=True)) or [()] * 7
    return sizes, window, strides, tuple(zip(lows, highs, strict=True)), base, taps


def convolution(spans, batch=2, ins=2, outs=3, feature_groups=1, batch_groups=1, reverse=None, orders=None):
    """`batch`, `ins` and `outs` are for each group."""
    sizes, window, strides, padding, base, taps = _columns(spans)
    x_dims, w_dims, out_dims = orders or [tuple(range(len(spans) + 2))] * 3
    reverse = reverse or (False,) * len(spans)
    x = whole_numbers(0, batch * batch_groups, ins * feature_groups, *sizes).transpose(np.argsort(x_dims))
    w = whole_numbers(1, outs * feature_groups * batch_groups, ins, *window).transpose(np.argsort(w_dims))

    def reference(x, w):
        from jax import lax

        w = np.flip(w, [d for d, flipped in zip(w_dims[2:], reverse, strict=True) if flipped])
        numbers = lax.ConvDimensionNumbers(x_dims, w_dims, out_dims)
        return lax.conv_general_dilated(x, w, strides, padding, base, taps, numbers, feature_groups, batch_groups)

    attrs = {"x_dims": x_dims, "w_dims": w_dims, "out_dims": out_dims, "strides": strides, "padding": padding}
    attrs |= {"x_dilation": base, "w_dilation": taps, "reverse": reverse, "dtype": F32}
    return Case(
        "convolution", (x, w), attrs | {"feature_groups": feature_groups, "batch_groups": batch_groups}, reference
    )


def _padded(x, fill, spans):
    from jax import lax

    return lax.pad(x, fill, [(span.low, span.high, span.base_dilation - 1) for span in spans])


def reduce_window(spans, kind="maximum", init=-np.inf):
    sizes, window, strides, padding, base, taps = _columns(spans)

    def reference(x, init):
        views = np.lib.stride_tricks.sliding_window_view(_padded(x, init, spans), [span.reach for span in spans])
        views = views[tuple(slice(None, None, step) for step in strides + taps)]
        return getattr(np, kind).reduce(views, tuple(range(-len(spans), 0)), initial=init)

    attrs = {"window": window, "strides": strides, "padding": padding, "base_dilation": base, "window_dilation": taps}
    arrays = (whole_numbers(2, *sizes), np.array(init, F32))
    return Case("reduce_window", arrays, attrs | {"body": Body.of(kind, F32)}, reference)


def select_and_scatter(spans, direction="GE", scatter="add", init=0, fill=None):
    """With `fill`, the padded op. The reference follows the specification one window at a time."""
    sizes, window, strides, padding, _, _ = _columns(spans)
    keeps = {"GE": np.greater_equal, "LT": np.less}[direction]

    def reference(x, source, init, fill=None):
        result = np.full(x.shape, init)
        for out in np.ndindex(source.shape):
            corner = [o * span.stride - span.low for o, span in zip(out, spans, strict=True)]
            places = [tuple(np.add(corner, tap)) for tap in np.ndindex(window)]
            inside = [all(0 <= i < size for i, size in zip(place, sizes, strict=True)) for place in places]
            pairs = [(x[p], p) if real else (fill, None) for p, real in zip(places, inside, strict=True)]
            if pairs := [pair for pair in pairs if pair[0] is not None]:
                _, place = functools.reduce(lambda a, b: a if keeps(a[0], b[0]) else b, pairs)
                if place:
                    result[place] = getattr(np, scatter)(result[place], source[out])
        return result

    scalars = [np.array(value, F32) for value in (init, fill) if value is not None]
    arrays = (whole_numbers(3, *sizes), whole_numbers(4, *(span.outputs for span in spans)), *scalars)
    attrs = {"window": window, "strides": strides, "padding": padding}
    attrs |= {"select": comparison(direction), "scatter": Body.of(scatter, F32)}
    return Case("padded_" * (fill is not None) + "select_and_scatter", arrays, attrs, reference)


def cumulative(shape, dim, kind="add", reverse=False):
    """The kind "latest" keeps the last number that is not zero: associative, but not commutative."""
    x = whole_numbers(5, *shape)
    if kind == "latest":
        x *= whole_numbers(6, *shape) > 1
        body = Body.build((F32, F32), lambda emit, a, b: [emit.select(emit.compare("EQ", b, 0), a, b)])
    join = (lambda a, b: np.where(b == 0, a, b)) if kind == "latest" else getattr(np, kind)

    def reference(x):
        rows = np.moveaxis(x, dim, 0)
        parts = (rows[i:] if reverse else rows[: i + 1] for i in range(len(rows)))
        return np.stack([functools.reduce(join, part) for part in parts], dim)

    body = body if kind == "latest" else Body.of(kind, F32)
    return Case("cumulative", (x,), {"dim": dim, "body": body, "reverse": reverse}, reference)


def random_convolution(rng):
    spans = [random_span(rng) for _ in range(rng.choice([1, 1, 1, 2]))]
    groups = rng.choice([(1, 1)] * 4 + [(2, 1), (3, 1), (4, 1), (1, 2), (1, 5)])
    orders = [tuple(rng.sample(range(len(spans) + 2), len(spans) + 2)) for _ in range(3)]
    sizes = (rng.choice([1, 1, 2, 3, 6]) for _ in range(3))
    return convolution(spans, *sizes, *groups, tuple(rng.random() < 0.3 for _ in spans), orders)


def random_reduce_window(rng):
    spans = [random_span(rng) for _ in range(rng.choice([1, 2]))]
    if rng.random() < 0.3:
        spans = [
            Span(span.size + span.reach, span.window, span.stride, 0, 0, 1, span.window_dilation) for span in spans
        ]
    return reduce_window(spans, *rng.choice([("add", 0), ("add", 1), ("maximum", 1), ("minimum", 9), ("multiply", 1)]))


def random_select_and_scatter(rng):
    spans = [random_span(rng, 9, (1,)) for _ in range(rng.choice([1, 2]))]
    scatter, fill = rng.choice(["add", "add", "maximum", "subtract"]), rng.choice([None, None, 1, -np.inf])
    return select_and_scatter(spans, rng.choice(["GE", "LT"]), scatter, rng.choice([0, 2]), fill)


def random_cumulative(rng):
    shape = [rng.randint(1, 20) for _ in range(rng.randint(1, 2))]
    return cumulative(shape, rng.randrange(len(shape)), rng.choice(["add", "maximum", "latest"]), rng.random() < 0.5)
