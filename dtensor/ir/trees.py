"""Nested dicts, lists and tuples of arguments and results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from layouts import DTensorError


class Tree(NamedTuple):
    """The nesting of a value, without its leaves."""

    kind: str  # "leaf", "none", "tuple", "list" or "dict"
    children: tuple[Tree, ...] = ()
    keys: tuple[Any, ...] = ()  # a dict's keys, or a named tuple's fields
    named_tuple: Any = None

    @staticmethod
    def of(value: Any) -> Tree:
        if isinstance(value, Mapping):
            return Tree("dict", tuple(map(Tree.of, value.values())), tuple(value))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return Tree("tuple", tuple(map(Tree.of, value)), value._fields, type(value))
        if isinstance(value, list | tuple):
            return Tree("list" if isinstance(value, list) else "tuple", tuple(map(Tree.of, value)))
        return Tree("none") if value is None else LEAF

    @staticmethod
    def flat(count: int) -> Tree:
        return Tree("tuple", (LEAF,) * count)

    def paths(self, prefix: str = "") -> Iterator[str]:
        """The dotted path of each leaf."""
        if self.kind == "leaf":
            yield prefix
        for key, child in zip(self.keys or range(len(self.children)), self.children, strict=True):
            yield from child.paths(f"{prefix}.{key}" if prefix else str(key))

    def flatten(self, value: Any, path: str = "the arguments") -> list[Any]:
        """The leaves of `value`, which must nest as this tree does. Dicts may be in any order."""
        if self.kind in ("leaf", "none"):
            return [value] if self.kind == "leaf" else []
        if self.kind == "dict":
            if not isinstance(value, Mapping) or value.keys() != set(self.keys):
                raise DTensorError(f"{path}: expected a dict with the keys {list(self.keys)}", _SAME_NESTING)
            value = [value[key] for key in self.keys]
        elif not isinstance(value, (list, tuple)) or len(value) != len(self.children):
            got = len(value) if isinstance(value, list | tuple) else type(value).__name__
            raise DTensorError(f"{path}: expected {len(self.children)} items, got {got}", _SAME_NESTING)
        if self.children.count(LEAF) == len(value):
            return list(value)
        leaves = []
        for key, child, item in zip(self.keys or range(len(value)), self.children, value, strict=True):
            leaves += [item] if child is LEAF else child.flatten(item, f"{path}[{key!r}]")
        return leaves

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        remaining = iter(leaves)
        if self.kind in ("leaf", "none"):
            return next(remaining) if self.kind == "leaf" else None
        items = [child.unflatten(remaining) for child in self.children]
        if self.kind == "dict":
            return dict(zip(self.keys, items, strict=True))
        if self.named_tuple:
            return self.named_tuple(*items)
        return items if self.kind == "list" else tuple(items)


LEAF = Tree("leaf")
_SAME_NESTING = "Pass values nested as they were when the graph was made."
