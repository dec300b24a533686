"""The trace in progress: a Builder that stamps each op with the user's source line and scope."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from dtensor.ir.builder import Builder
from dtensor.ir.ops import Block, Location, Value
from expanders.core.signature import Signature
from layouts import DTensorError, Mesh

_LIBRARIES = frozenset({"dtensor", "expanders", "layouts", "numpy", "scipy", "contextlib"})
_current: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)
_location = functools.lru_cache(4096)(Location)


class Trace(Builder):
    """Inside `with trace.activate()`, NumPy calls on traced arrays add ops here.

    With `find_lines=False` ops take `location` as the caller sets it.
    """

    def __init__(self, name: str = "main", mesh: Mesh | None = None, find_lines: bool = True) -> None:
        super().__init__(name, mesh)
        self.find_lines = find_lines
        self.scope = ""
        self.open_blocks = {self.body}
        self.variables: dict[object, list[Value]] = {}  # the inputs that each Variable was given for
        self.prototypes: dict[Value, Value] = {}  # the argument of the np.zeros_like or the like that made a value
        self.defined: dict[object, str] = {}  # the names of functions, by their structure

    @contextlib.contextmanager
    def activate(self) -> Iterator[Trace]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        self.open_blocks.add(block)
        try:
            with super().inside(block):
                yield block
        finally:
            self.open_blocks.discard(block)

    def here(self) -> Location | None:
        return user_line(self.scope) if self.find_lines else self.location

    def add(self, sig: Signature, operands: Sequence[Value], regions: tuple[Block, ...] = ()) -> Sequence[Value]:
        self.location = self.here()
        return super().add(sig, operands, regions)

    def apply(self, kind: str, operands: Sequence[Value], attrs: Mapping[str, Any]) -> Sequence[Value]:
        try:
            return super().apply(kind, operands, attrs)
        except DTensorError as error:
            raise refusal(error.problem, error.remedy) from None


def user_line(scope: str = "") -> Location | None:
    """The innermost line on the stack that is not a library's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not _is_library(frame.f_globals.get("__name__")):
            return _location(frame.f_code.co_filename, frame.f_lineno, scope)
        frame = frame.f_back
    return None


@functools.cache
def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Step out of the trace in progress, to work on plain arrays and lasting variables."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


def current() -> Trace | None:
    return _current.get()


def active() -> Trace:
    """The trace in progress, which there must be."""
    trace = _current.get()
    if trace is None:
        raise refusal(
            "a traced value is used outside dt.trace",
            "Return it from the traced function, and get its data from graph.run or program.run.",
        )
    return trace


def refusal(problem: str, remedy: str) -> DTensorError:
    """An error placed at the user's line."""
    trace = _current.get()
    return DTensorError(problem, remedy, str((trace.here() if trace else user_line()) or ""))
