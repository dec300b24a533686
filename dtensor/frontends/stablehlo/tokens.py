"""MLIR's tokens, types and attributes, parsed a line at a time and only where the reader asks."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

from dtensor.frontends.stablehlo.literals import TOKEN, dense_array, tensor_type, unquote
from dtensor.limits import MAX_NESTING
from layouts import Array, DTensorError, TensorType

T = TypeVar("T")
Type = TensorType | tuple["Type", ...]
Attributes = dict[str, Any]

STRING = r'"(?:[^"\\]++|\\.)*+"'
VALUE = r"%[0-9a-z\w$.#-]++"  # the ranges make the set a table, which is twice as quick to match
# Types, dense constants, lists of sizes, shardings and convolution layouts are one token each, which saves parsing.
# So is the dictionary of an argument or a result, if all that matters in it is a sharding.
_TOKENS = re.compile(
    rf"""\s*+(
      [,:=()}}\]] | {VALUE} | tensor<[0-9a-z]*+[^<>]*+(?:<[^<>]*+>[^<>]*+)*+>
    | \{{(?:(?:jax\.result_info\ =\ "[^"\\<]*+",\ )?sdy\.sharding\ =\ \#sdy\.sharding<@[^<>\\]*+>\}}|)
    | loc\(\#\w++\) | dense(?:_resource)?<[^>]*+>?
    | -> | [-+]?[0-9][\w.]*+(?:(?<=[eE])[-+][0-9]++)? | @?{STRING}? | [\#!@^]?[a-z\w$._]++(?:-\w[\w$.]*+)*+
    | \[[\w,\ ]++\]x\[[\w,\ ]++\]->\[[\w,\ ]++\] | \[[0-9]{{1,18}}+(?:,\ [0-9]{{1,18}}+)*+\]
    | <(?:@|mesh<[^<>]*+>)(?:[^<>"]++|{STRING})*+> | //.* | \S
    )""",
    re.VERBOSE,
).findall
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}
_STRUCTS = {"gather", "scatter", "dot", "ragged_dot", "channel_handle"}
_CHECK_TEXT = "Check the text there, or print the module again."


class Dense(NamedTuple):
    """A dense attribute, not yet decoded."""

    token: str
    type: TensorType

    @property
    def array(self) -> Array:
        return dense_array(self.token, self.type)


class Tokens:
    """A cursor over `lines`. `line` counts those read, and `pending` holds the rest of the last one, reversed."""

    def __init__(self, lines: list[str]) -> None:
        self.lines, self.line = lines, 0
        self.pending: list[str] = []
        self.depth = 0

    def load_line(self) -> None:
        self.load_text(self._next_line())

    def load_text(self, text: str) -> None:
        tokens = _TOKENS(text.rstrip())
        if tokens and tokens[-1].startswith("//"):
            tokens.pop()
        elif tokens and tokens[-1].startswith("dense<") and not tokens[-1].endswith(">"):
            parts = [tokens.pop()]
            while ">" not in parts[-1]:
                parts.append(self._next_line())
            tokens += _TOKENS(" ".join(parts).rstrip())
        self.pending += tokens[::-1]

    def _next_line(self) -> str:
        if self.line == len(self.lines):
            raise DTensorError("the module is cut off here", "Copy or print the whole of it again.")
        self.line += 1
        return self.lines[self.line - 1]

    def at_end(self) -> bool:
        while not self.pending and self.line < len(self.lines):
            self.load_line()
        return not self.pending

    def peek(self) -> str:
        while not self.pending:
            self.load_line()
        return self.pending[-1]

    def take(self) -> str:
        while not self.pending:
            self.load_line()
        return self.pending.pop()

    def accept(self, token: str) -> bool:
        pending = self.pending
        if (pending[-1] if pending else self.peek()) != token:
            return False
        pending.pop()
        return True

    def follows(self, token: str) -> bool:
        """Like `accept`, but only on the current line."""
        pending = self.pending
        if not pending or pending[-1] != token:
            return False
        pending.pop()
        return True

    def expect(self, token: str) -> None:
        if (found := self.take()) != token:
            self.refuse(found, repr(token))

    def refuse(self, found: str, wanted: str) -> NoReturn:
        if not any(map(str.strip, self.lines[self.line :])) and not self.lines[self.line - 1].rstrip().endswith("}"):
            self.line = len(self.lines)
            self._next_line()
        raise DTensorError(f"expected {wanted}, but found {found[:60]!r}", _CHECK_TEXT)

    def descend(self) -> None:
        """Enter a nested construct; the caller lowers `depth` on leaving it."""
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise DTensorError(f"the text nests over {MAX_NESTING} deep", "Flatten the program.")

    def until(self, closer: str, item: Callable[[], T]) -> list[T]:
        """Items between commas, up to and including `closer`."""
        self.descend()
        items = []
        if not self.accept(closer):
            items.append(item())
            while (token := self.take()) == ",":
                items.append(item())
            if token != closer:
                self.refuse(token, f"',' or {closer!r}")
        self.depth -= 1
        return items

    def bracketed(self) -> str:
        """The text from the opening bracket that comes next to its partner."""
        parts: list[str] = []
        depth = 0
        while depth or not parts:
            parts.append(self.take())
            depth += (parts[-1] in _CLOSERS) - (parts[-1] in _CLOSERS.values())
        pairs = itertools.pairwise(["(", *parts])
        return "".join([f" {token}" if last[-1].isalnum() and token[0].isalnum() else token for last, token in pairs])

    def location(self) -> str:
        """The `loc(...)` that comes next on this line, or ""."""
        if not self.pending or self.pending[-1][0] != "l":
            return ""
        if self.pending[-1].startswith("loc("):
            return self.pending.pop()
        return f"loc{self.bracketed()}" if self.follows("loc") else ""

    def type(self) -> Type:
        token = self.take()
        if token.startswith("tensor<"):
            return tensor_type(token)
        if token == "tuple":
            self.expect("<")
            return tuple(self.until(">", self.type))
        if token not in ("!stablehlo.token", "!mhlo.token"):
            self.refuse(token, "a tensor type")
        return TOKEN

    def types(self) -> list[Type]:
        """Types in parentheses, or else between commas."""
        if self.accept("("):
            return self.until(")", self.type)
        types = [self.type()]
        while self.follows(","):
            types.append(self.type())
        return types

    def dictionary(self, closer: str = "}") -> Attributes:
        """The entries after an opening bracket. A name alone is True."""
        return dict(self.until(closer, self._entry))

    def attributes(self, is_required: bool = False) -> Attributes:
        """The dictionary that comes next, if one does."""
        if self.peek()[0] != "{":
            if is_required:
                self.refuse(self.take(), "'{'")
            return {}
        token = self.pending.pop()
        return self.dictionary() if token == "{" else {"sdy.sharding": token[token.index("<") : -1]}

    def _entry(self) -> tuple[str, Any]:
        return unquote(self.take()), self.typed_attribute() if self.accept("=") else True

    def typed_attribute(self) -> Any:
        """An attribute and its optional `: type`. A slice's `0:8:2` becomes a tuple."""
        value = self.attribute()
        if not self.follows(":"):
            return value
        if self.peek().startswith("tensor<"):
            return Dense(str(value), tensor_type(self.take()))
        suffix = self.attribute()
        if not isinstance(suffix, int):
            return value
        return value, suffix, self.attribute() if self.follows(":") else 1

    def attribute(self) -> Any:
        """A number, bool, string, tuple or dict. Names, shardings and other dialects' attributes stay text."""
        token = self.take()
        first = token[0]
        if token == "[":
            return tuple(self.until("]", self.typed_attribute))
        if first == "[" and "x" not in token:
            return tuple(map(int, token[1:-1].split(",")))
        if first in "0123456789-+":
            return self._number(token)
        if first in '"@':
            return unquote(token.removeprefix("@"))
        if first == "{":
            self.pending.append(token)
            return self.attributes()
        if first == "#":
            return self._dialect_attribute(token)
        if token in ("(", "<") or (token.isalpha() and token != "array" and self.pending[-1:] == ["<"]):
            self.pending += [token] * (token in _CLOSERS)
            text = self.bracketed()
            if token != "(" or not self.follows("->"):
                return text
            return text, self.types() if self.peek() == "(" else [self.type()]
        if token == "array":
            self.expect("<")
            self.take()
            self.accept(":")
            return tuple(self.until(">", self.attribute))
        if token in (")", "]", "}", ">", ",", ":", "="):
            self.refuse(token, "an attribute")
        return {"true": True, "false": False}.get(token, token)

    def _number(self, token: str) -> float:
        try:
            return float(token) if "." in token else int(token, 16 if "x" in token else 10)
        except ValueError:
            self.refuse(token, "a number")

    def _dialect_attribute(self, name: str) -> Any:
        if not self.pending or not self.pending[-1].startswith("<"):
            return name
        if self.pending[-1] != "<":
            return self.take()
        if name == "#sdy.sharding_per_value":
            self.take()
            return tuple(sharding for listed in self.until(">", self._shardings) for sharding in listed)
        if name.partition(".")[2] in _STRUCTS:
            self.take()
            return self.dictionary(">")
        text = self.bracketed()[1:-1]
        return text.rpartition(" ")[2] if name in ("#stablehlo", "#mhlo", "#chlo") else text

    def _shardings(self) -> list[str]:
        self.expect("[")
        return self.until("]", self.take)
