"""What passes use to spend little time on each op."""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from _typeshed import SupportsGetItem

K = TypeVar("K")
V = TypeVar("V")


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """For passes that make many objects and free few."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def picked(table: SupportsGetItem[K, V], keys: Sequence[K]) -> tuple[V, ...]:
    """The entry for each key. The few keys of a common op are spelled out, which is twice as quick."""
    count = len(keys)
    if count == 2:
        return table[keys[0]], table[keys[1]]
    if count == 1:
        return (table[keys[0]],)
    if count == 3:
        return table[keys[0]], table[keys[1]], table[keys[2]]
    return tuple(map(table.__getitem__, keys)) if count else ()


def spliced(items: Sequence[K], replacements: Mapping[K, Sequence[K]]) -> Iterator[K]:
    """`items`, with several in the place of some."""
    return itertools.chain.from_iterable(map(replacements.get, items, zip(items)))
