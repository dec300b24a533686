"""From FILE and the options that all commands share, to a graph and its program."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any

from dtensor.files import refuse_overwrite
from dtensor.frontends.load import load_any
from dtensor.ir.graph import Graph
from dtensor.passes.expansion.expand import expand
from dtensor.passes.planning.propagate import partition
from dtensor.plan import Plan
from dtensor.program import Program
from expanders.core.registry import lookup
from expanders.core.signature import signature
from layouts import DTensorError, Layout, Mesh
from layouts.strings import parse_layout, parse_mesh


@dataclasses.dataclass
class Source:
    file: str
    mesh: str | None
    layout: Sequence[str]
    layouts: Sequence[str]
    shape: Sequence[str]
    free: bool
    memory: str | None
    hardware: str | None
    strict: bool = False
    fft: str | None = None
    variant: Sequence[str] = ()
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)

    @property
    def has_layouts(self) -> bool:
        return bool(self.layout or self.layouts)

    def require_new(self, output: str | None, *inputs: str | None) -> None:
        """Refuse an output that is one of the files being read."""
        refuse_overwrite(output, self.file, self.hardware, *self.layouts, *inputs)

    def program(self) -> Program:
        """A saved plan is taken as it is, unless an option asks for another."""
        options: dict[str, Any] = {
            lookup(kind).kind: name for kind, name in _pairs("--variant", self.variant, "fft=ring")
        }
        given = {"strict": self.strict, "memory": self.memory, "hardware": self.hardware, "fft": self.fft}
        options |= {key: value for key, value in given.items() if value}
        loaded = self.read()
        start = time.perf_counter()
        if isinstance(loaded, Graph):
            program = partition(self.annotated(loaded), **options)
        elif options or self.has_layouts or self.mesh or self.free:
            program = partition(self.annotated(loaded.source), **{**loaded.options, **options})
        else:
            program = expand(loaded)
        self.seconds["partition"] = time.perf_counter() - start
        return program

    def graph(self) -> Graph:
        loaded = self.read()
        return loaded if isinstance(loaded, Graph) else loaded.source

    def read(self) -> Graph | Plan:
        shapes = {name: _shape(name, text) for name, text in _pairs("--shape", self.shape, "arg0=8,128")}
        start = time.perf_counter()
        loaded = load_any(self.file, shapes)
        self.seconds["read"] = time.perf_counter() - start
        return loaded

    def annotated(self, graph: Graph) -> Graph:
        """`graph` with the layouts that the options give, all on one mesh."""
        if not (self.has_layouts or self.mesh or self.free):
            return graph
        own = graph.meshes
        default, mesh = own[0] if len(own) == 1 else None, self.given_mesh()
        if default and mesh and str(mesh) == str(default):
            mesh = default  # which has the file's device order
        if self.free:
            from dtensor.passes.planning.search import unannotated

            graph = unannotated(graph).copy(mesh=default)
        for path in self.layouts:
            from dtensor.frontends.stored.layout_file import annotate_from

            mesh = annotate_from(graph, path, mesh)
        for pattern, text in _pairs("--layout", self.layout, "arg0=data,_"):
            place = f"--layout {pattern}={text}"
            if not (mesh := mesh or default):
                raise DTensorError("the file names no single mesh", "Give one, as in --mesh data=2,model=4.", place)
            try:
                graph.annotate(pattern, parse_layout(text, mesh))
            except DTensorError as error:
                raise error.at(place) from None
        if mesh and mesh not in own:
            if len(own) > 1 and not self.free:
                raise DTensorError(f"the file has {len(own)} meshes, and {mesh} is none of them", "Give one of them.")
            _move_to(graph, mesh)
        return graph

    def given_mesh(self) -> Mesh | None:
        try:
            return None if self.mesh is None else parse_mesh(self.mesh)
        except DTensorError as error:
            raise error.at("--mesh") from None


def _move_to(graph: Graph, mesh: Mesh) -> None:
    """Put the file's own layouts on `mesh`, by the names of their axes."""

    def moved(layout: Layout, place: str) -> Layout:
        try:
            return Layout(layout.spec, mesh, layout.partial, layout.reduction, layout.replicated)
        except DTensorError as error:
            remedy = f"The file has {layout} on {layout.mesh} there: keep those axes, or drop its layouts with --free."
            raise DTensorError(error.problem, remedy, place) from None

    graph.mesh = mesh
    graph.annotations = {name: moved(layout, name) for name, layout in graph.annotations.items()}
    for op in graph.ops:
        if op.kind == "relayout":
            op.sig = signature(op.kind, op.sig.operands, {**op.attrs, "layout": moved(op.attrs["layout"], op.place)})


def _pairs(flag: str, texts: Sequence[str], example: str) -> Iterator[tuple[str, str]]:
    for text in texts:
        name, _, value = text.rpartition("=")
        if not name.strip():
            raise DTensorError(f"{text!r} has no name before an =", f"Write it as {flag} {example}.", flag)
        yield name.strip(), value.strip()


def _shape(name: str, text: str) -> list[int]:
    sizes = text.strip("[]()").replace(",", " ").replace("x", " ").split()
    if not all(size.isdecimal() and len(size) < 19 for size in sizes):
        raise DTensorError(f"{text!r} is not a shape", f"Write it as --shape {name}=8,128.", "--shape")
    return list(map(int, sizes))
