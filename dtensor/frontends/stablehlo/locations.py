"""Resolves MLIR's `loc(...)` to the user's file, line and scope."""

from __future__ import annotations

import functools
import re

from dtensor.frontends.stablehlo.literals import unquote
from dtensor.frontends.stablehlo.tokens import STRING
from dtensor.ir.ops import Location

_ALIAS = re.compile(r"\n[ \t]*+(#[\w$.]++) *+= *+(loc\(.*)")
_PART = re.compile(rf"(#[\w$.]++)|({STRING}?)(?::([0-9]{{1,9}}))?")
_MAX_VISITS = 500


class Locations(dict[str, Location | None]):
    """Maps the text of a location to its innermost frame outside any installed package, or to None."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._parts: dict[str, list[tuple[str, str, str]]] = {}

    @functools.cached_property
    def _aliases(self) -> dict[str, str]:
        return dict(_ALIAS.findall(f"\n{self._text}"))

    def __missing__(self, text: str) -> Location | None:
        frame, path = None, None
        stack, visits = _PART.findall(text)[::-1], 0
        while stack and (visits := visits + 1) < _MAX_VISITS:
            alias, name, line = stack.pop()
            if alias:
                if alias not in self._parts:
                    self._parts[alias] = _PART.findall(self._aliases.get(alias, ""))[::-1]
                stack += self._parts[alias]
            elif not line:
                # JAX wraps an op's path in a second name, "add:", that only repeats the op's type.
                path = name if path is None and not name.endswith(':"') else path
            elif "site-packages" not in name and "dist-packages" not in name:
                frame = name, line
                break
            else:
                frame = frame or (name, line)
        location = self[text] = frame and Location(unquote(frame[0]), int(frame[1]), _scope(unquote(path or "")))
        return location


def _scope(path: str) -> str:
    """ "jit(step)/block0/attention/dot_general" without the jitted functions and the op."""
    return "/".join([part for part in path.split("/")[:-1] if not part.startswith(("jit(", "pjit("))])
