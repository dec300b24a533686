"""Builds a graph op by op."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dtensor.ir.devices import cluster_on, nested
from dtensor.ir.graph import Graph
from dtensor.ir.ops import Block, Cluster, Function, Location, Value, new_op, new_value
from dtensor.ir.trees import Tree
from dtensor.limits import MAX_NESTING
from expanders.core.emitter import Emitter, types_of
from expanders.core.signature import Signature, require, signature
from layouts import DTensorError, Layout, Mesh, TensorType
from layouts.mesh import require_mesh

RegionBuilder = Callable[..., Iterable[Value]]


class Builder(Emitter[Value]):
    """Appends ops to `block`, giving each the current `location` and `cluster`."""

    def __init__(self, name: str = "main", mesh: Mesh | None = None) -> None:
        if mesh is not None:
            require_mesh(mesh)
        self.name, self.mesh = name, mesh
        self.body = self.block = Block()
        self.location: Location | None = None
        self.cluster: Cluster | None = None
        self.functions: dict[str, Function] = {}
        self.names: dict[str, Value] = {}
        self.annotations: dict[str, Layout] = {}
        self.bound: dict[str, Any] = {}
        self.same_layout: list[tuple[str, ...]] = []
        self.next_id = 0
        self._depth = 0

    def input(self, name: str, value_type: TensorType) -> Value:
        value = self.label(new_value(value_type), name)
        self.body.args.append(value)
        return value

    def label(self, value: Value, name: str) -> Value:
        """Name `value`, so that it can be annotated and asked about."""
        if self.names.get(name, value) is not value or (name[:3] == "out" and name[3:].isdecimal()):
            raise DTensorError(f"the name {name!r} is taken", "Choose another; results are out0, out1...")
        self.names[name] = value
        value.label = value.label or name
        return value

    def add(self, sig: Signature, operands: Sequence[Value], regions: tuple[Block, ...] = ()) -> Sequence[Value]:
        op = new_op(sig, operands, self.next_id, self.location, self.cluster, regions)
        self.next_id += 1
        self.block.ops.append(op)
        return op.results

    def apply(self, kind: str, operands: Sequence[Value], attrs: Mapping[str, Any]) -> Sequence[Value]:
        try:
            return self.add(signature(kind, types_of(operands), attrs), operands)
        except DTensorError as error:
            raise error.at(self.location) from None

    def relayout(self, x: Value, layout: Layout) -> Value:
        return self.op("relayout", x, layout=layout)

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        require(self._depth < MAX_NESTING, f"regions nest over {MAX_NESTING} deep", "Flatten the program.")
        outer, self.block = self.block, block
        self._depth += 1
        try:
            yield block
        finally:
            self.block = outer
            self._depth -= 1

    def region(self, types: Iterable[TensorType], build: RegionBuilder) -> Block:
        """The block that `build(*arguments)` fills."""
        with self.inside(Block(new_value(t) for t in types)) as block:
            block.results = list(build(*block.args))
        return block

    def region_op(
        self,
        kind: str,
        operands: Sequence[Value],
        regions: Iterable[Block],
        results: Iterable[TensorType],
        **attrs: Any,
    ) -> Sequence[Value]:
        sig = signature(kind, types_of(operands), attrs, tuple(results))
        return self.add(sig, operands, tuple(regions))

    def while_loop(self, condition: RegionBuilder, body: RegionBuilder, init: Sequence[Value]) -> Sequence[Value]:
        """`condition` returns a list of one boolean scalar; `body` returns the next carries."""
        types = [x.type for x in init]
        regions = self.region(types, condition), self.region(types, body)
        self._require_results(regions[0], [TensorType((), bool)], "a loop's condition")
        self._require_results(regions[1], types, "a loop's body")
        return self.region_op("while", init, regions, types)

    def case(self, index: Value, branches: Iterable[RegionBuilder]) -> Sequence[Value]:
        """Run the branch at the int32 scalar `index`, or the last if it is out of range."""
        regions = [self.region((), branch) for branch in branches]
        types = [x.type for x in regions[0].results]
        for region in regions:
            self._require_results(region, types, "a branch")
        return self.region_op("case", [index], regions, types)

    def function(self, name: str, types: Iterable[TensorType], build: RegionBuilder, **attributes: Any) -> None:
        require(name not in self.functions, f"the function {name!r} is defined twice", "Rename one.")
        self.functions[name] = Function(self.region(types, build), attributes)

    def call(self, callee: str, *operands: Value, **attrs: Any) -> Sequence[Value]:
        require(callee in self.functions, f"there is no function {callee!r}", "Define it before the call.")
        results = [x.type for x in self.functions[callee].body.results]
        return self.region_op("call", operands, (), results, callee=callee, **attrs)

    @contextlib.contextmanager
    def on(self, place: Mesh | str | None) -> Iterator[None]:
        """Put the ops made inside on a mesh or a named device. An outer name fills the unset fields."""
        outer = self.cluster
        self.cluster = outer if place is None else nested(cluster_on(place), outer, fills_fields=True)
        try:
            yield
        finally:
            self.cluster = outer

    def parallel_execute(
        self, branches: Sequence[RegionBuilder], on: Sequence[Mesh | str | None] | None = None, **attrs: Any
    ) -> Sequence[Value]:
        """Run the branches side by side, each `on` its mesh or device. Gives all their results, in order."""
        places = [None] * len(branches) if on is None else on
        require(
            isinstance(places, list | tuple) and 0 < len(branches) == len(places),
            "parallel_execute needs at least one region, and one place for each",
            "Write parallel_execute(f, g, on=[mesh, mesh]).",
        )
        regions = []
        for branch, place in zip(branches, places, strict=True):
            with self.on(place):
                regions.append(self.region((), branch))
        types, counts = [x.type for r in regions for x in r.results], tuple(len(r.results) for r in regions)
        return self.region_op("parallel_execute", (), regions, types, counts=counts, **attrs)

    def finish(self, results: Any, in_tree: Tree | None = None) -> Graph:
        """The graph that returns `results`: a value, or nested dicts, lists and tuples of them."""
        out_tree = Tree.of(results)
        self.body.results = out_tree.flatten(results)
        in_tree = in_tree or Tree.flat(len(self.body.args) - len(self.bound))
        held = self.functions, self.names, self.annotations, self.bound, self.same_layout
        return Graph(self.body, in_tree, out_tree, self.next_id, self.name, self.mesh, *held)

    def _require_results(self, region: Block, types: list[TensorType], what: str) -> None:
        if (given := [x.type for x in region.results]) != types:
            error = DTensorError(f"{what} returns {given}, not {types}", "Make the shapes and dtypes agree.")
            raise error.at(self.location)
