"""The Program: what each device runs."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from dtensor.ir.graph import Graph
from dtensor.ir.ops import Block, Location, Move, Op, Value
from dtensor.passes.expansion import accounting
from dtensor.passes.expansion.accounting import Collective, Cost
from dtensor.plan import Plan
from layouts import DTensorError, Layout
from layouts.errors import did_you_mean

if TYPE_CHECKING:
    from dtensor.backends.lowering.state import PureProgram
    from dtensor.files import AnyPath
    from dtensor.report.why import Explanation


class Fallback(NamedTuple):
    """An op that runs replicated for want of a rule, and the bytes spent on gathering its operands."""

    kind: str
    wire_bytes: float
    source: Location | None
    op: Op


class Program:
    """Ops with local shapes, and explicit collectives. Every device runs the same `body`.

    `shards` maps each value of `graph` to the local value that holds it in the layout `plan.made` gives.
    """

    def __init__(self, plan: Plan, body: Block, shards: Mapping[Value, Value]) -> None:
        self.plan, self.graph, self.mesh, self.body, self.shards = plan, plan.graph, plan.mesh, body, shards
        self.input_layouts, self.output_layouts = plan.input_layouts, plan.output_layouts
        self.clusters = list(plan.clusters.values())  # one for each mesh
        self.has_state = bool(plan.flow.resources)
        self.is_divided = len(self.clusters) > 1 or plan.flow.has_parallel_regions
        self._pure: dict[object, PureProgram] = {}

    def pure(self, same_as: tuple[tuple[int, int], ...] = ()) -> PureProgram:
        """The form with no variables. `same_as` pairs inputs with earlier ones that get the same variable."""
        from dtensor.backends.lowering.state import lower_state

        return self._pure.get(same_as) or self._pure.setdefault(same_as, lower_state(self, same_as))

    @functools.cached_property
    def united(self) -> Program:
        """For a program on several meshes, with no variables: the form on one mesh of all their devices."""
        from dtensor.backends.lowering.meshes import lower_meshes

        return lower_meshes(self)

    @property
    def plain(self) -> Program:
        """What engines run and `emit` writes: a program with no variables, on one mesh."""
        pure = self.pure().program if self.has_state else self
        return pure.united if pure.is_divided else pure

    def lowered_to(self, graph: Graph, body: Block, inputs: list[Layout], outputs: list[Layout]) -> Program:
        """The same work as `body`, with the inputs and results of `graph` in these layouts."""
        lowered = Program(self.plan, body, {})
        lowered.graph, lowered.input_layouts, lowered.output_layouts = graph, inputs, outputs
        lowered.has_state = False
        return lowered

    @property
    def ops(self) -> list[Op]:
        return list(self.body.walk())

    @functools.cached_property
    def cost(self) -> Cost:
        return accounting.cost_of(self.body)

    @functools.cached_property
    def collectives(self) -> list[Collective]:
        return accounting.collectives(self.body)

    @functools.cached_property
    def fallbacks(self) -> list[Fallback]:
        gathered = dict.fromkeys(self.plan.fallbacks, 0.0)
        for collective in self.collectives if gathered else ():
            move = collective.op.origin
            if isinstance(move, Move) and move.user and move.user in gathered:
                gathered[move.user] += collective.wire_bytes
        return [Fallback(op.kind, nbytes, op.location, op) for op, nbytes in gathered.items()]

    def run(self, *args: Any, engine: str | None = None, sharded: bool = False) -> Any:
        """Run on "local", "mpi" or "xla", with arguments and results nested as the graph's function has them.

        An argument is a whole array or a ShardedArray, whose engine is then the default. Results are whole
        arrays, or with `sharded` stay on their devices.
        """
        from dtensor.backends.engines import run_program

        return run_program(self, args, engine, sharded)

    def bytes_sent(self, *args: Any, engine: str | None = None) -> int:
        """Run, and count at the engine's collectives the bytes that one device sends."""
        from dtensor.backends.engines import bytes_sent

        return bytes_sent(self, args, engine)

    def check(self, *args: Any, engine: str = "local", tolerance: float | None = None) -> None:
        """Raise CheckError unless every device's shards match the unsharded result.

        Padding is poisoned. `tolerance` is relative to each result's largest value.
        """
        from dtensor.backends.check import check_program

        check_program(self, args, engine, tolerance)

    def emit(self, target: str = "text", device: int | None = None) -> str:
        """The program as "text", "stablehlo" or "python"; with `device`, that device's own view."""
        if device is not None and not any(device in mesh.devices for mesh in self.plan.clusters):
            raise DTensorError(f"the mesh {self.mesh} has no device {device}", "Give one of its device ids.")
        if target == "text":
            from dtensor.backends.text import emit_text

            return emit_text(self, device)
        if target == "stablehlo":
            from dtensor.backends.stablehlo import emit_stablehlo

            return emit_stablehlo(self.plain)
        if target == "python":
            from dtensor.backends.python import emit_python

            return emit_python(self.plain, device).text
        raise DTensorError(f"there is no target {target!r}", did_you_mean(target, ["text", "python", "stablehlo"]))

    def why(self, subject: str | Collective) -> Explanation:
        """See `Plan.why`."""
        return self.plan.why(subject)

    def summary(self, rows: int | None = 6) -> str:
        """The costs, the dearest collectives and the largest tensors, as `dtensor plan` prints them."""
        from dtensor.report.summary import overview

        return overview(self, rows)

    def report(self, path: AnyPath) -> None:
        """Write one offline HTML page for exploring the program."""
        from dtensor.files import write_text
        from dtensor.report.page import page

        write_text(path, page(self))

    def _repr_html_(self) -> str:
        from dtensor.report.notebook import program_html

        return program_html(self)

    def verify(self) -> None:
        """Check the ops, and that each value has the local shape that its layout gives."""
        from dtensor.ir.verifier import verify_block

        verify_block(self.body, {})
        pairs = [(x, self.plan.made[x], shard) for x, shard in self.shards.items()]
        for x, layout, shard in (
            *pairs,
            *zip(self.graph.body.results, self.output_layouts, self.body.results, strict=True),
        ):
            if shard.type is not layout.local_type(x.type):
                raise DTensorError(f"{x} in {layout} has the shard {shard.type}", "Correct the op's expansion.")

    def __str__(self) -> str:
        return self.emit("text")

    def __repr__(self) -> str:
        return f"<Program {self.graph.name} on {self.mesh}: {len(self.collectives)} collectives>"
