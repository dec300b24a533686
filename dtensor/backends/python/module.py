"""The text of a whole Python program."""

from __future__ import annotations

import functools
import hashlib
import itertools
import linecache
import os
import re
import tokenize
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from dtensor.backends.python.constants import Constants
from dtensor.backends.python.terms import Names, Statement, Term, form, listed
from dtensor.backends.python.variables import manage_buffers, name_variables
from dtensor.backends.python.writer import Writer
from dtensor.ir.printer import one_line
from layouts import Layout, TensorType
from layouts.shards import block_of

if TYPE_CHECKING:
    from dtensor.program import Program

_IMPORTS = ("Body", "Layout", "Literal", "Mesh", "TensorType", "kernels", "literal", "main")
_GLOBALS = ("INPUTS", "OUTPUTS", "complex", "float", "frozenset", "mesh", "ml_dtypes", "np", "step")
_HEADER = '''"""A per-device program, written by dtensor. Each rank runs `step` on its own shards.

    {launch} [--inputs IN] [--outputs OUT]
"""
'''
_LINE = 120


class Source(NamedTuple):
    text: str
    kernels: frozenset[str]  # the op kinds whose kernels it calls by name


def emit_python(program: Program, device: int | None = None) -> Source:
    mesh, graph = program.mesh, program.graph
    position = None if device is None else mesh.devices.index(device)
    names = Names([*_IMPORTS, *_GLOBALS, "device"])
    constants = Constants(names, mesh)
    writer = Writer(constants, position)
    parameters = [writer.variable(local, x.name) for local, x in zip(program.body.args, graph.inputs, strict=True)]
    for parameter, x in zip(parameters, graph.inputs, strict=True):
        parameter.name = names.new(x.name)
    suite: list[Statement] = []
    suite.append(Statement((), form("return [{}]", listed(writer.block(program.body, suite)))))
    name_variables(suite, writer.hints, names)
    manage_buffers(suite)
    suite[-1].frees = ()

    def border(name: str, whole: TensorType, layout: Layout) -> str:
        held = str(layout.local_type(whole))
        if position is not None:
            held += f", [{', '.join(f'{s.start}:{s.stop}' for s in block_of(layout, whole.shape, position))}]"
        return f"    {name!r}: ({constants.source(whole)}, {constants.source(layout)}),  # holds {held}"

    inputs = [border(x.name, x.type, layout) for x, layout in zip(graph.inputs, program.input_layouts, strict=True)]
    outputs = [border(n, x.type, layout) for (n, x), layout in zip(graph.outputs, program.output_layouts, strict=True)]
    own = "" if device is None else f", device={device}"
    if bound := program.plan.graph.bound:
        own += f", bound={list(bound)!r}"
    sections = [
        [f"mesh = {mesh!r}", *constants.definitions],
        ["INPUTS = {", *inputs, "}", "OUTPUTS = {", *outputs, "}\n"],
        [_wrapped(f"def step({', '.join(['device', *(x.name for x in parameters)])}):", ""), *_lines(suite, "    ")],
        ['\nif __name__ == "__main__":', f"    main(step, mesh, INPUTS, OUTPUTS{own})\n"],
    ]
    code = "\n\n".join("\n".join(section) for section in sections)
    launch = f"mpiexec -n {mesh.size} python FILE" if device is None else f"mpiexec ... : -n 1 python DEVICE_{device}"
    return Source(f"{_HEADER.format(launch=launch)}\n{_imports(code)}\n{code}", frozenset(writer.kernels))


def _imports(code: str) -> str:
    libraries = "import ml_dtypes\n" * ("ml_dtypes." in code) + "import numpy as np\n\n" * ("np." in code)
    used = [name for name in _IMPORTS if name in code and re.search(rf"\b{name}[.(\[]", code)]
    return f"{libraries}from dtensor.runtime import {', '.join(used)}\n"


def _lines(suite: Sequence[Statement], indent: str) -> Iterator[str]:
    shown = None
    for statement in suite:
        location = statement.op.location if statement.op else None
        place = (
            f"{os.path.basename(location.file)}:{location.line}"
            if location and (statement.note or location != shown)
            else ""
        )
        shown = location or shown
        if statement.note or place:
            yield f"{indent}# {one_line(': '.join(filter(None, [place, statement.note])))}"
        for header, inner in statement.clauses:
            text = header.source()
            if text == "while True" and not inner[0].targets and inner[0].op is statement.op:
                text, inner = f"while {listed([*inner[0].term.children()]).source()}", inner[1:]
            yield f"{indent}{text}:"
            yield from list(_lines(inner, indent + "    ")) or [f"{indent}    pass"]
        if not statement.clauses and (text := _simple(statement)):
            yield _wrapped(text, indent)
        if statement.frees:
            yield f"{indent}del {', '.join(x.name for x in statement.frees)}"


def _simple(statement: Statement) -> str:
    targets, term = statement.targets, statement.term
    if statement.is_update or not targets:
        return term.source()
    if not statement.op and len(targets) > 1:  # of a loop's carries, those overwritten in place need no assignment
        pairs = [(x, y) for x, y in zip(targets, term.children(), strict=True) if x.name != y.name]
        targets, term = [x for x, _ in pairs], listed([y for _, y in pairs])
    left, right = _names(targets), term.source()
    if len(left + right) > _LINE // 2 and not statement.op and len(targets) > 1:
        right = f"({right})"  # so that it can be wrapped
    return "" if left == right else f"{left} = {right}"


def _names(terms: Sequence[Term]) -> str:
    return ", ".join(x.name for x in terms)


def _wrapped(text: str, indent: str) -> str:
    """A long line broken after the commas of its outermost brackets, which a tokenizer tells from a string's."""
    if len(indent + text) <= _LINE:
        return indent + text
    depth, breaks = 0, []
    for token in tokenize.generate_tokens(iter([text, ""]).__next__):
        depth += (token.string in ("(", "[", "{")) - (token.string in (")", "]", "}"))
        if depth == 1 and token.string == ",":
            breaks.append(token.end[1])
    lines = [indent]
    for start, end in itertools.pairwise([0, *breaks, len(text)]):
        if start and len(lines[-1]) + end - start > _LINE:
            lines.append(f"{indent}        {text[start:end].lstrip()}")
        else:
            lines[-1] += text[start:end]
    return "\n".join(lines)


@functools.lru_cache(maxsize=64)
def load_step(text: str) -> Callable[..., list[Any]]:
    """The `step` of a program that `emit_python` wrote. Tracebacks show its lines."""
    name = f"<dtensor program {hashlib.sha256(text.encode()).hexdigest()[:8]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "dtensor_program"}
    exec(compile(text, name, "exec"), namespace)
    step: Callable[..., list[Any]] = namespace["step"]
    return step


def failing_place(error: BaseException) -> str:
    """The user's source line for the statement of a `step` that raised `error`, from the comment above it."""
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.name == "step" and frame.filename.startswith("<dtensor program"):
            above = "".join(linecache.getlines(frame.filename)[: frame.lineno])
            return str(["", *re.findall(r"^ +# (.+?:\d+)(?:: .*)?$", above, re.MULTILINE)][-1])
    return ""
