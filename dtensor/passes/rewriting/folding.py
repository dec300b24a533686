"""Constant folding: which ops are evaluated while a graph is simplified, and by what."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from expanders.core.signature import Signature
from layouts import Array, DTensorError, TensorType

FoldHook = Callable[[Signature, Sequence[Array]], Sequence[Array] | None]
"""Gets a pure op and its constant operands. Returns its results, or None to leave the op alone."""

NEVER_FOLDED = ("relayout", "broadcast_in_dim")
"""They say where data lies, which a constant would forget."""


def fold_with_kernel(sig: Signature, operands: Sequence[Array]) -> Sequence[Array] | None:
    """The default hook: the op's own kernel."""
    if sig.expander.kernel is None:
        return None
    with np.errstate(all="ignore"):
        output = sig.expander.kernel(*operands, **sig.attrs)
    return output if isinstance(output, tuple | list) else [output]


class Folder(NamedTuple):
    hook: FoldHook = fold_with_kernel
    max_elements: int = 64

    def fold(self, sig: Signature, operands: Sequence[Array]) -> list[Array]:
        """The results of a pure op that is not NEVER_FOLDED, or none if it is to stay."""
        if not all(0 <= t.size <= self.max_elements for t in sig.results):
            return []
        results = self.hook(sig, operands)
        if results is None:
            return []
        arrays = [np.asarray(x) for x in results]
        if (given := tuple([TensorType(x.shape, x.dtype) for x in arrays])) != sig.results:
            raise DTensorError(f"folding {sig} gave {list(given)}, not {list(sig.results)}", "Correct the fold hook.")
        return arrays


FOLDER = contextvars.ContextVar("folder", default=Folder())  # noqa: B039 (immutable)


@contextlib.contextmanager
def folding(hook: FoldHook = fold_with_kernel, max_elements: int = Folder().max_elements) -> Iterator[None]:
    """Inside, constants are folded by `hook`, for results of at most `max_elements`."""
    token = FOLDER.set(Folder(hook, max_elements))
    try:
        yield
    finally:
        FOLDER.reset(token)
