import numpy as np

from expanders.core.body import Body
from expanders.windows.geometry import Span
from tests.op_table import Case
from tests.window_cases import F32, convolution, cumulative, reduce_window, select_and_scatter, whole_numbers

SAME, STRIDED, TRANSPOSED = Span(7, 3, 1, 1, 1), Span(11, 4, 2, -1, 2), Span(4, 3, 1, 2, 1, base_dilation=2)
POOL = Span(9, 3, 2, 0, 1)


def _largest_with_tag(emit, value, tag, other, other_tag):
    keep = emit.compare("GE", value, other)
    return [emit.select(keep, value, other), emit.select(keep, tag, other_tag)]


def _tag_of_largest(x, tags, *_):
    windows, tags = (np.lib.stride_tricks.sliding_window_view(a, 20) for a in (x, tags))
    return windows.max(1), tags[np.arange(len(tags)), windows.argmax(1)]


TAGGED = {"window": (20,), "strides": (1,), "padding": ((0, 0),), "base_dilation": (1,), "window_dilation": (1,)}

CASES = [
    convolution([SAME, STRIDED], orders=[(0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2)]),
    convolution([TRANSPOSED], ins=5, outs=1, reverse=(True,)),
    convolution([Span(13, 7, 1, 1, 1, window_dilation=2)], reverse=(True,)),
    convolution([Span(14, 2, 1, 9, 0, window_dilation=9)], ins=1, outs=1, feature_groups=5),
    convolution([Span(2, 3, 1, 1, 1)], batch_groups=2),
    convolution([Span(0, 2, 1, 2, 2)]),
    convolution([]),
    reduce_window([POOL, Span(2, 1)]),
    reduce_window([TRANSPOSED, STRIDED], "add", 1),
    reduce_window([Span(23, 20, 3)], "add", 1),
    Case(
        "reduce_window",
        (whole_numbers(0, 25), np.arange(25, dtype=F32), np.array(-np.inf, F32), np.array(0, F32)),
        TAGGED | {"body": Body.build([F32] * 4, _largest_with_tag)},
        _tag_of_largest,
    ),
    select_and_scatter([POOL, Span(2, 2, 1, 1, 0)]),
    select_and_scatter([Span(8, 3), Span(5, 2, 2)], init=2),
    select_and_scatter([SAME], "LT", "subtract"),
    select_and_scatter([POOL, SAME], fill=-np.inf),
    cumulative((13, 12), 0),
    cumulative((2, 5), 0, "maximum", reverse=True),
    cumulative((12, 13), 1, "latest", reverse=True),
    cumulative((23,), 0, "latest"),
]
