"""Every graph pass by name, so that each can be run alone."""

from __future__ import annotations

import functools
from collections.abc import Callable

from dtensor.ir.graph import Graph
from dtensor.passes.planning.propagate import flow_of
from dtensor.passes.rewriting.simplify import Step, simplify
from layouts import DTensorError
from layouts.errors import did_you_mean


def _clusters(graph: Graph) -> Graph:
    rebuilt = simplify(graph, Step(0))
    flow_of(rebuilt)
    return rebuilt


def _only(steps: Step) -> Callable[[Graph], Graph]:
    return functools.partial(simplify, steps=steps)


PASSES: dict[str, Callable[[Graph], Graph]] = {
    "specialise-calls": _only(Step(0)),
    "inline": _only(Step.INLINE),
    "fold": _only(Step.FOLD),
    "cse": _only(Step.CSE),
    "idioms": _only(Step.IDIOMS),
    "loops": _only(Step.LOOPS),
    "dead-code": _only(Step.DEAD_CODE),
    "sink-resource-writes": _only(Step.SINK_WRITES),
    "simplify": simplify,
    "clusters": _clusters,
}


def run_pass(graph: Graph, name: str) -> Graph:
    """A new graph, after the pass called `name`. See `dt.PASSES`."""
    if name not in PASSES:
        raise DTensorError(f"there is no pass {name!r}", did_you_mean(name, PASSES))
    return PASSES[name](graph)
