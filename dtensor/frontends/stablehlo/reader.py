"""Parses blocks of statements, in the pretty or the generic form."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from dtensor.frontends.stablehlo.locations import Locations
from dtensor.frontends.stablehlo.lowering import constrain, lower, require_types
from dtensor.frontends.stablehlo.shardings import Meshes
from dtensor.frontends.stablehlo.statement import Statement, integers
from dtensor.frontends.stablehlo.tokens import Attributes, Tokens, Type
from dtensor.ir.builder import Builder
from dtensor.ir.ops import Block, Location, Value, new_value
from dtensor.limits import MAX_OPS
from dtensor.passes.rewriting.refine import Deferred
from expanders.core.signature import Signature, require
from layouts import DTensorError, TensorType

_RETURNS = ("return", "func.return", "stablehlo.return", "mhlo.return", "sdy.return")


class Bundle(tuple["Item", ...]):
    """A value of a tuple type. It exists only while reading: blocks and ops take its leaves."""

    @property
    def type(self) -> Type:
        return tuple(item.type for item in self)


Item = Value | Bundle
Arguments = list[tuple[str, Type]]


class Parsed(NamedTuple):
    operands: Sequence[Item]
    results: Sequence[Item]
    place: str


def leaves(items: Iterable[Any]) -> list[Any]:
    """The values in `items`, or the tensor types, with every tuple opened."""
    found = []
    for item in items:
        if isinstance(item, tuple):
            found += leaves(item)
        else:
            found.append(item)
    return found


def _bundled(value_type: Type, values: Iterator[Value]) -> Item:
    return next(values) if isinstance(value_type, TensorType) else Bundle([_bundled(t, values) for t in value_type])


class Reader(Tokens):
    """Appends what it parses to `builder`. `values` maps the names in scope to what they stand for."""

    def __init__(self, text: str, file_name: str) -> None:
        super().__init__(text.split("\n"))
        self.file_name = file_name
        self.locations = Locations(text)
        self.meshes = Meshes(text)
        self.builder = Builder()
        self.values: dict[str, Any] = {}
        self.in_main = True
        self.has_deferred = False
        self.calls: dict[Signature, str] = {}  # each distinct call, and where it is first made

    def region(self, arguments: Arguments, attrs: Sequence[Attributes] = ()) -> Block:
        """The block in the braces that come next. `attrs` may give its arguments shardings."""
        self.expect("{")
        self.descend()
        if self.pending or not arguments:
            arguments = self._block_label() or arguments
        outer_names = len(self.values)
        with self.builder.inside(Block()) as block:
            for i, (name, value_type) in enumerate(arguments):
                values = (
                    [new_value(value_type)]
                    if type(value_type) is TensorType
                    else [*map(new_value, leaves([value_type]))]
                )
                block.args += values
                if i < len(attrs):
                    values = constrain(self.builder, self.meshes, values, attrs[i])
                self._define(name, _bundled(value_type, iter(values)))
            self.statements(block)
        if outer_names:
            for _ in range(len(self.values) - outer_names):
                self.values.popitem()
        else:
            self.values.clear()
        self.expect("}")
        self.depth -= 1
        return block

    def _block_label(self) -> Arguments:
        if not self.peek().startswith("^"):
            return []
        self.take()
        arguments = self.until(")", self.argument) if self.accept("(") else []
        self.expect(":")
        return arguments

    def argument(self) -> tuple[str, Type]:
        name = self.take()
        if name[0] != "%":
            self.refuse(name, "an argument such as %arg0")
        self.expect(":")
        value_type = self.type()
        self.location()
        return name, value_type

    def statements(self, block: Block) -> None:
        """Fill the block that the builder is in, up to and including its return."""
        while self.statement():
            pass

    def statement(self) -> Parsed | None:
        """Read and lower one statement. None if it ended the block."""
        builder = self.builder
        if builder.next_id >= MAX_OPS:
            raise DTensorError(f"the module has over {MAX_OPS:,} ops", "Roll repeated layers into a loop.")
        token = self.take()
        number, names = self.line, []
        while token.startswith("%"):
            names.append((token, self.attribute() if self.follows(":") else None))
            if not self.accept(","):
                self.expect("=")
            token = self.take()
        s = self._named(token)
        items, types = self._generic(s) if token.startswith('"') else self._pretty(s, names)
        place = self.location()
        if s.name in _RETURNS:
            builder.block.results = leaves(items)
            return None
        builder.location, count = self.location_of(place, number), len(builder.block.ops)
        try:
            results = self._lower(s, items, types)
            self._define_results(names, results)
        except DTensorError as error:
            raise DTensorError(error.problem, error.remedy, f"{self.file_name}:{number}") from None
        self._note_ops(count, number)
        return Parsed(items, results, place)

    def location_of(self, place: str, number: int) -> Location | None:
        """Ops of JAX's own helper functions have no frame; left without a location, they take their caller's."""
        location = self.locations[place] if place else None
        return location or (Location(self.file_name, number) if self.in_main or not place else None)

    def _note_ops(self, start: int, number: int) -> None:
        """Keep track of the calls and the deferred ops that line `number` has added to the block since `start`."""
        for op in self.builder.block.ops[start:]:
            if op.sig.kind == "call":
                self.calls.setdefault(op.sig, f"{self.file_name}:{number}")
            elif isinstance(op.sig.expander, Deferred):
                self.has_deferred = True

    def _named(self, token: str) -> Statement:
        name = token.strip('"')
        if "." not in name and name not in ("call", "return"):
            self.refuse(token, "an op, or a return at the end of the block")
        return Statement(name, name.rpartition(".")[2], (), (), {}, (), (), self.meshes)

    def _lower(self, s: Statement, items: list[Item], types: list[Type]) -> list[Item]:
        if s.kind == "tuple":
            require(len(types) == 1 and Bundle(items).type == types[0], "the tuple's type is not that of its elements")
            return [Bundle(items)]
        if s.kind == "get_tuple_element":
            index = sum(integers(s.words[0])) if s.words else s.integer("index")
            if len(items) != 1 or not isinstance(items[0], Bundle) or not 0 <= index < len(items[0]):
                raise DTensorError(f"the operand is no tuple with an element {index}", "Correct the index.")
            return [items[0][index]]
        s.operands, s.results = leaves(items), tuple(leaves(types))
        values = iter(lower(self.builder, s))
        return [_bundled(t, values) for t in types]

    def _define_results(self, names: list[tuple[str, Any]], results: list[Item]) -> None:
        counts = [count if isinstance(count, int) else 1 for _, count in names]
        if names and (sum(counts) != len(results) or min(counts) < 1):
            raise DTensorError(f"the op has {len(results)} results, not {sum(counts)}", "Name each result once.")
        remaining = iter(results)
        for (name, given), count in zip(names, counts, strict=True):
            group = [next(remaining) for _ in range(count)]
            self._define(name, group[0])
            if given:
                self.values.update({f"{name}#{i}": item for i, item in enumerate(group)})

    def _define(self, name: str, item: Item) -> None:
        if name in self.values or "#" in name:
            raise DTensorError(f"{name} is defined twice", "Rename one.")
        self.values[name] = item

    def _operand(self) -> Item:
        name = self.take()
        item: Item | None = self.values[name] if name in self.values else self.values.get(name.removesuffix("#0"))
        if item is None:
            if not name.startswith("%") or not self.pending:
                self.refuse(name, "a value that is defined")
            raise DTensorError(f"{name} is not defined here", "Define each value before its uses.")
        return item

    def _generic(self, s: Statement) -> tuple[list[Item], list[Type]]:
        self.expect("(")
        items = self.until(")", self._operand)
        if self.accept("<"):
            s.attrs.update(self.attributes(is_required=True))
            self.expect(">")
        if self.accept("("):
            s.regions = tuple(self.until(")", lambda: self.region([])))
        s.attrs.update(self.attributes())
        self.expect(":")
        return items, self._signature(items, 0)

    def _pretty(self, s: Statement, names: list[tuple[str, Any]]) -> tuple[list[Item], list[Type]]:
        """Operands, keywords and dictionaries up to the colon; every op's pretty form is close to that."""
        if s.name in _RETURNS and not (self.pending and self.peek().startswith("%")):
            return [], []
        if s.kind == "while":
            return self._while(s)
        items = self._up_to_colon(s)
        if s.kind == "reduce":
            items = items[::2] + items[1::2]
        types = self._signature(items, sum(count if isinstance(count, int) else 1 for _, count in names))
        if s.kind == "reduce" and "applies" not in s.words:
            s.regions = (self._reducer(),)
        return items, types

    def _up_to_colon(self, s: Statement) -> list[Item]:
        items: list[Item] = []
        words: list[Any] = []
        pending = self.pending
        while (token := pending[-1] if pending else self.peek()) != ":":
            following = pending[-2] if len(pending) > 1 else ""
            if token in ("(", ")", ","):
                pending.pop()
                if token == ")" and pending == ["{"] and s.name.startswith("sdy."):
                    s.regions = (self.region([]),)
            elif token[0] == "%":
                if following == ":" and s.name.startswith("sdy.") and s.kind.endswith("computation"):
                    s.regions = (self.region(self.until(")", self.argument)),)
                else:
                    items.append(self._operand())
            elif token[0] == "{":
                s.attrs.update(self.attributes())
            elif token == "init":
                pending.pop()
                self.expect(":")
            elif following == "=":
                del pending[-2:]
                value = self.bracketed() if token == "manual_axes" else self.attribute()
                s.attrs[token] = (value, self.attribute()) if self.follows("x") else value
            else:
                words.append(self.attribute())
        pending.pop()
        s.words = words
        return items

    def _signature(self, items: list[Item], result_count: int) -> list[Type]:
        """The result types. Short forms list them last, and leave out operand types that follow from them."""
        is_function = self.peek() == "("
        types = self.types()
        if is_function:
            self.expect("->")
        elif not self.follows("->"):
            return types[len(types) - result_count :]
        require_types([x.type for x in leaves(items)], leaves(types), "the operands are")
        return self.types()

    def _reducer(self) -> Block:
        self.expect("reducer")
        pairs = []
        while self.accept("("):
            pairs += self.until(")", self.argument)
        return self.region(pairs[::2] + pairs[1::2])

    def _while(self, s: Statement) -> tuple[list[Item], list[Type]]:
        def carry() -> tuple[str, Item]:
            name = self.take()
            self.expect("=")
            return name, self._operand()

        self.expect("(")
        carries = self.until(")", carry)
        types = self.types() if self.accept(":") else []
        require(len(types) == len(carries), "the loop's carries and types differ in number", "Give one type each.")
        if self.accept("attributes"):
            s.attrs.update(self.attributes(is_required=True))
        arguments = [(name, t) for (name, _), t in zip(carries, types, strict=True)]
        for keyword in ("cond", "do"):
            self.expect(keyword)
            s.regions += (self.region(arguments),)
        return [item for _, item in carries], types
