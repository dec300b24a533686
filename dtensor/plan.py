"""The Plan: a layout for every value and every use of it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dtensor.ir.graph import Graph
from dtensor.ir.ops import Block, Cluster, Op, Value
from dtensor.passes.planning.columns import Candidates
from dtensor.passes.planning.costs import CostModel
from dtensor.passes.planning.flow import Flow, Node
from dtensor.passes.planning.variables import bind_variables
from expanders.core.expander import Strategy, view_strategy
from layouts import DTensorError, Layout, Mesh

if TYPE_CHECKING:
    from dtensor.files import AnyPath
    from dtensor.passes.expansion.accounting import Collective
    from dtensor.program import Program
    from dtensor.report.origins import Origins
    from dtensor.report.why import Explanation


class Plan:
    """`graph` is the simplified graph that the layouts belong to, and `source` the one that the user gave.

    `candidates` and `choices` record each decision: what was on offer, at what price, and what won.
    """

    def __init__(
        self,
        graph: Graph,
        flow: Flow,
        model: CostModel,
        candidates: Mapping[Node, Candidates],
        choices: Mapping[Node, Strategy],
    ) -> None:
        self.graph = self.source = graph
        self.options: dict[str, Any] = {}  # with which `propagate` plans `source` in the same way
        self.flow, self.mesh, self.model, self.candidates, self.choices = flow, flow.mesh, model, candidates, choices
        self.strategies: dict[Op, Strategy] = {}  # views have none: each use makes its own
        self.made: dict[Value, Layout] = {}
        self.wanted: dict[tuple[Op | Block, int], Layout] = {}  # at the borders of the graph and its regions
        self.drops: dict[Op, set[Value]] = {}  # to save memory, the values whose gathered copies die before an op
        self._adopt(choices)
        self.clusters = _clusters(flow)
        self.inferred: set[int] = set()  # the resource arguments whose layouts the clusters record
        if flow.resources:
            self.choices = dict(choices)
            bind_variables(self)

    def _adopt(self, choices: Mapping[Node, Strategy]) -> None:
        made, strategies, wanted = self.made, self.strategies, self.wanted
        for node, strategy in choices.items():
            if len(node.results) == 1:
                made[node.results[0]] = strategy.results[0]
            elif node.results:
                made.update(zip(node.results, strategy.results, strict=True))
            if node.op:
                strategies[node.op] = strategy
            elif node.slots:
                wanted.update(zip(node.slots, strategy.operands, strict=True))

    def choose(self, node: Node, strategy: Strategy) -> None:
        """Overrule one decision, while the plan is being made."""
        assert isinstance(self.choices, dict)
        self.choices[node] = strategy
        self._adopt({node: strategy})

    def with_choices(self, choices: Mapping[Node, Strategy], drops: dict[Op, set[Value]] | None = None) -> Plan:
        plan = Plan(self.graph, self.flow, self.model, self.candidates, choices)
        plan.source, plan.options, plan.drops = self.source, self.options, drops or {}
        return plan

    @property
    def input_layouts(self) -> list[Layout]:
        return [self.made[x] for x in self.graph.inputs]

    @property
    def output_layouts(self) -> list[Layout]:
        return [self.wanted[self.graph.body, i] for i in range(len(self.graph.body.results))]

    @functools.cached_property
    def value_layouts(self) -> dict[Value, Layout]:
        """The layout of every value. A view has that of its first use."""
        layouts = dict(self.made)
        views = {node.results[0]: node for node in self.flow.nodes if node.is_view}
        for node, strategy in self.choices.items():
            for x, layout in zip(node.operands, strategy.operands, strict=True):
                while x not in layouts:
                    layouts[x], view = layout, views[x]
                    if view.operands:
                        x, layout = view.operands[0], view_strategy(view.sig, layout).operands[0]
        return layouts

    @functools.cached_property
    def layouts(self) -> dict[str, Layout]:
        """The layouts of the inputs, the named values and the results."""
        is_quick = all(x in self.made for x in self.graph.names.values())
        known = self.made if is_quick else self.value_layouts
        named = {name: known.get(x) or self.graph.annotations.get(name) for name, x in self.graph.names.items()}
        outputs = {f"out{i}": layout for i, layout in enumerate(self.output_layouts)}
        return {name: layout for name, layout in named.items() if layout} | outputs

    @functools.cached_property
    def fallbacks(self) -> list[Op]:
        """The ops that run replicated because they have no sharding rule."""
        return [op for op in self.strategies if not op.sig.expander.has_rule(op.sig)]

    def layout(self, name: str) -> Layout:
        if name in self.layouts:
            return self.layouts[name]
        found = self.graph.find(name)
        layouts = {self.layouts.get(key) or self.value_layouts.get(x) for key, x in found.items()}
        if len(layouts) > 1:
            raise DTensorError(
                f"{name!r} matches values in different layouts", f"Name one, such as {next(iter(found))}."
            )
        if (layout := layouts.pop()) is None:
            raise DTensorError(f"no result needs {name!r}, so it has no layout", "Return it, or ask about another.")
        return layout

    def find(self, pattern: str) -> dict[str, Value]:
        """The values that a name, a glob, a source line ("model.py:12") or a scope stands for."""
        from dtensor.report.find import find_values

        return find_values(self.graph, self.source, pattern)

    def why(self, subject: str | Collective) -> Explanation:
        """Why a value has its layout, or why a collective is there; and what other annotations would change."""
        from dtensor.report.why import explain

        return explain(self, subject)

    @functools.cached_property
    def origins(self) -> Origins:
        from dtensor.report.origins import Origins

        return Origins(self)

    @functools.cached_property
    def program(self) -> Program:
        """The plan's expansion."""
        from dtensor.passes.expansion.expand import expand

        return expand(self)

    def save(self, path: AnyPath) -> None:
        """As JSON, which `dt.load_plan` reads."""
        from dtensor.frontends.stored.plans import save_plan

        save_plan(self, path)

    def _repr_html_(self) -> str:
        return self.program._repr_html_()

    def __repr__(self) -> str:
        return f"<Plan of {self.graph.name} on {self.mesh}>"

    def __str__(self) -> str:
        from dtensor.ir.printer import Printer

        def note(op: Op) -> Any:
            return ", ".join(str(self.value_layouts[x]) for x in op.results)

        printer = Printer(note)
        inputs = [f"  input {printer.declare(x)}  # {self.made[x]}" for x in self.graph.inputs]
        return "\n".join([f"plan on {self.mesh}:", *inputs, *printer.lines(self.graph.body)]) + "\n"


def _clusters(flow: Flow) -> dict[Mesh, Cluster]:
    """The plan's own cluster for each mesh in use, with the attributes that the graph's clusters have."""
    meshes = dict.fromkeys(node.mesh for node in flow.nodes) if flow.meshes else [flow.mesh]
    clusters = {mesh: Cluster(mesh) for mesh in meshes}
    for given in flow.clusters:
        if given.mesh in clusters:
            clusters[given.mesh].attributes.update(given.attributes)
    return clusters
