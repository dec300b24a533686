"""Parses a module and its functions, and makes the Graph of `main`."""

from __future__ import annotations

import graphlib
import re
from collections.abc import Sequence

from dtensor.frontends.stablehlo.lines import LineReader
from dtensor.frontends.stablehlo.literals import unquote
from dtensor.frontends.stablehlo.lowering import call_attributes, constrain, require_types
from dtensor.frontends.stablehlo.reader import leaves
from dtensor.frontends.stablehlo.tokens import Attributes, Type
from dtensor.ir.graph import Graph
from dtensor.ir.ops import Block, Function, Value
from dtensor.limits import MAX_LINES, MAX_OPS
from dtensor.passes.rewriting.refine import refine
from dtensor.passes.speed import gc_paused
from expanders.core.signature import require
from layouts import DTensorError, Layout
from layouts.errors import require_instance

_PRINT_TEXT = "Give StableHLO text, as jax.jit(f).lower(...).as_text() or Exported.mlir_module() returns it."


def read_stablehlo(text: str, file_name: str = "<module>") -> Graph:
    """The graph of the module's `main`. If its inputs have `?` dimensions, `refine` it before planning."""
    with gc_paused():
        graph, has_deferred = _read(text, file_name)
        return refine(graph, {}) if has_deferred and all(x.type.is_static for x in graph.inputs) else graph


def read_unrefined(text: str, file_name: str) -> Graph:
    """The graph with the statements that wait for `refine` still in it."""
    with gc_paused():
        return _read(text, file_name)[0]


def _read(text: str, file_name: str) -> tuple[Graph, bool]:
    require_instance(text, str, "text", _PRINT_TEXT)
    text = text.removeprefix("\ufeff")
    try:
        require(not text.startswith(("ML\xefR", "ML\ufffdR")), "this is MLIR bytecode", _PRINT_TEXT)
        require(not text[:1000].lstrip().startswith(("HloModule", "ENTRY")), "this is HLO text", _PRINT_TEXT)
        _check_size(text)
        reader = _ModuleReader(text, file_name)
        return reader.graph(), reader.has_deferred
    except DTensorError as error:
        raise error.at(file_name) from None


def _check_size(text: str) -> None:
    """Count before parsing, so that a runaway module costs little time and no memory."""
    if len(text) > MAX_OPS and (lines := text.count("\n")) > MAX_OPS:
        remedy = "Roll repeated layers into a loop."
        require(lines <= MAX_LINES, f"the module has over {MAX_LINES:,} lines", remedy)
        ops = sum(1 for _ in re.finditer(r"\n[ \t]*+%", text))
        require(ops <= MAX_OPS, f"the module has over {MAX_OPS:,} ops", remedy)


class _ModuleReader(LineReader):
    def __init__(self, text: str, file_name: str) -> None:
        super().__init__(text, file_name)
        self.annotations: dict[str, Layout] = {}

    def graph(self) -> Graph:
        try:
            while not self.at_end():
                self._declaration()
        except DTensorError as error:
            raise error.at(f"{self.file_name}:{self.line}") from None
        builder, functions = self.builder, self.builder.functions
        require(functions, "there is no function here", _PRINT_TEXT)
        require("main" in functions, f"none of the functions {list(functions)[:8]} is @main", "Name the entry @main.")
        builder.body, builder.mesh = functions.pop("main").body, self.meshes.main
        self._check_calls()
        _check_inlining(functions)
        for i, value in enumerate(builder.body.args):
            builder.label(value, f"arg{i}")
        results = builder.body.results
        graph = builder.finish(results[0] if len(results) == 1 else tuple(results))
        graph.annotations = self.annotations
        return graph

    def _check_calls(self) -> None:
        for sig, place in self.calls.items():
            function = self.builder.functions.get(callee := sig.attrs["callee"])
            if function is None:
                problem = "@main calls itself" if callee == "main" else f"there is no function @{callee}"
                raise DTensorError(problem, "Call a private function of the module.", place)
            try:
                require_types([x.type for x in function.body.args], sig.operands, f"@{callee} takes")
                require_types([x.type for x in function.body.results], sig.results, f"@{callee} gives")
            except DTensorError as error:
                raise error.at(place) from None

    def _declaration(self) -> None:
        token = self.take()
        if token in ("module", '"builtin.module"'):
            self._module(is_generic=token != "module")
        elif token in ("func.func", '"func.func"'):
            self._generic_function() if token.startswith('"') else self._function()
        elif token in ("sdy.mesh", '"sdy.mesh"') or (token.startswith("#") and self.follows("=")):
            self._skip_line()
        elif token == "{" and self.follows("-"):  # the trailer of resource blobs, {-# ... #-}
            self.pending.clear()
            self.line = len(self.lines)
        else:
            require(self.depth or self.builder.functions, f"{token[:40]!r} does not start a module", _PRINT_TEXT)
            self.refuse(token, "a function")

    def _skip_line(self) -> None:
        """Pass over what was read beforehand: a mesh, or the alias of a location."""
        while self.pending and self.peek() not in ("}", "func.func"):
            self.bracketed()

    def _module(self, is_generic: bool) -> None:
        if is_generic:
            self.builder.name = str(self._properties().get("sym_name", "main"))
            self.expect("(")
        else:
            if self.peek().startswith("@"):
                self.builder.name = self.attribute()
            self._keyword_attributes()
        self.expect("{")
        self.descend()
        while not self.accept("}"):
            self._declaration()
        self.depth -= 1
        if is_generic:
            self._generic_trailer()
        self.location()

    def _properties(self) -> Attributes:
        self.expect("(")
        self.expect(")")
        if not self.accept("<"):
            return {}
        properties = self.attributes(is_required=True)
        self.expect(">")
        return properties

    def _generic_trailer(self) -> Attributes:
        self.expect(")")
        attrs = self.attributes()
        for token in (":", "(", ")", "->", "(", ")"):
            self.expect(token)
        return attrs

    def _keyword_attributes(self) -> Attributes:
        return self.attributes(is_required=True) if self.accept("attributes") else {}

    def _function(self) -> None:
        if self.peek() in ("public", "private", "nested"):
            self.take()
        if not (name := self.take()).startswith("@"):
            self.refuse(name, "a function's name")
        self.expect("(")
        arguments = self.until(")", lambda: (self.argument(), self._value_attributes()))
        results: list[tuple[Type, Attributes]] = []
        if self.accept("->"):
            listed = self.accept("(")
            results = (
                self.until(")", lambda: (self.type(), self._value_attributes())) if listed else [(self.type(), {})]
            )
        attrs = self._keyword_attributes()
        self._define_function(unquote(name[1:]), attrs, [x for x, _ in arguments], [a for _, a in arguments], results)
        self.location()

    def _value_attributes(self) -> Attributes:
        attrs = self.attributes()
        self.location()
        return attrs

    def _generic_function(self) -> None:
        attrs = self._properties()
        try:
            name, (_, types) = str(attrs["sym_name"]), attrs["function_type"]
            argument_attrs = list(map(dict, attrs.get("arg_attrs", ())))
            results = list(zip(types, map(dict, attrs.get("res_attrs") or [{}] * len(types)), strict=True))
            require(isinstance(types, list), "the function's type is malformed")
        except (KeyError, TypeError, ValueError):
            raise DTensorError("the function has no name or type among its properties", _PRINT_TEXT) from None
        self.expect("(")
        self._define_function(name, attrs, [], argument_attrs, results)
        self.builder.functions[name].attributes.update(call_attributes(self._generic_trailer()))
        self.location()

    def _define_function(
        self,
        name: str,
        attrs: Attributes,
        arguments: list[tuple[str, Type]],
        argument_attrs: list[Attributes],
        results: list[tuple[Type, Attributes]],
    ) -> None:
        """Shardings on `main` become annotations, and those on other functions `relayout` ops."""
        builder, place = self.builder, f"{self.file_name}:{self.line}"
        require(name not in builder.functions, f"@{name} is defined twice", "Rename one.")
        self.in_main, builder.location = name == "main", None
        block = self.region(arguments, () if self.in_main else argument_attrs)
        builder.functions[name] = Function(block, call_attributes(attrs))
        given, declared = [x.type for x in block.results], leaves(t for t, _ in results)
        try:
            require_types(given, declared, f"@{name} returns")
            grouped = _grouped(block.results, [t for t, _ in results])
            if self.in_main:
                types = [t for _, t in arguments] or [x.type for x in block.args]
                self._annotate("arg", _grouped(block.args, types), argument_attrs)
                self._annotate("out", grouped, [a for _, a in results])
            else:
                self._constrain_results(block, grouped, [a for _, a in results])
        except DTensorError as error:
            raise error.at(place) from None

    def _annotate(self, prefix: str, groups: list[Sequence[Value]], attrs: list[Attributes]) -> None:
        index = 0
        for group, given in zip(groups, attrs, strict=False):
            for layout in self.meshes.annotated(given, [x.rank for x in group]):
                if layout:
                    self.annotations[f"{prefix}{index}"] = (
                        layout.reduced() if layout.partial and prefix == "out" else layout
                    )
                index += 1

    def _constrain_results(self, block: Block, groups: list[Sequence[Value]], attrs: list[Attributes]) -> None:
        with self.builder.inside(block):
            pairs = zip(groups, attrs, strict=True)
            block.results = [x for group, given in pairs for x in constrain(self.builder, self.meshes, group, given)]


def _check_inlining(functions: dict[str, Function]) -> None:
    """Refuse recursion, and functions that would be too large with their calls inlined."""
    ops = {name: list(function.body.walk()) for name, function in functions.items()}
    callees = {name: [op.attrs["callee"] for op in ops[name] if op.kind == "call"] for name in ops}
    sizes: dict[str, int] = {}
    try:
        for name in graphlib.TopologicalSorter(callees).static_order():
            sizes[name] = len(ops[name]) + sum(sizes[callee] for callee in callees[name])
            require(sizes[name] <= MAX_OPS, f"inlining gives @{name} over {MAX_OPS:,} ops", "Use a loop.")
    except graphlib.CycleError as error:
        raise DTensorError(f"@{error.args[1][0]} calls itself", "Write the recursion as a loop.") from None


def _grouped(values: Sequence[Value], types: list[Type]) -> list[Sequence[Value]]:
    """`values` cut into the leaves of each type."""
    if tuple not in map(type, types):
        return list(zip(values))
    remaining = iter(values)
    return [[next(remaining) for _ in leaves([t])] for t in types]
