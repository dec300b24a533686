"""Reads a graph or a plan from a file."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from dtensor.files import AnyPath, read_text
from dtensor.frontends.stablehlo import read_stablehlo
from dtensor.ir.graph import Graph
from dtensor.passes.rewriting.refine import refine
from dtensor.plan import Plan
from layouts import DTensorError

Shapes = Mapping[str, Sequence[int]]


def load(path: AnyPath, shapes: Shapes | None = None) -> Graph:
    """Read StableHLO text or a saved graph, plain or gzipped; "-" is standard input. A saved plan gives its graph.

    `shapes` gives the actual shapes of inputs that have `?` dimensions, by name or glob.
    """
    loaded = load_any(path, shapes)
    return loaded.source if isinstance(loaded, Plan) else loaded


def load_plan(path: AnyPath) -> Plan:
    """Read what `plan.save` wrote."""
    loaded = load_any(path)
    if not isinstance(loaded, Plan):
        raise DTensorError("this is a graph, not a plan", "Read it with dt.load.", os.fspath(path))
    return loaded


def load_any(path: AnyPath, shapes: Shapes | None = None) -> Graph | Plan:
    name = "<stdin>" if path == "-" else os.fspath(path)
    try:
        text = read_text(path)
        is_json = name.lower().endswith(".json") or text[:4096].lstrip().startswith(('{"', "{\n", "{\r", "{ "))
        loaded = _read_json(text) if is_json else read_stablehlo(text, name)
        return refine(loaded.source if isinstance(loaded, Plan) else loaded, shapes) if shapes else loaded
    except DTensorError as error:
        raise error.at(name) from None


def _read_json(text: str) -> Graph | Plan:
    from dtensor.frontends.stored.documents import parse
    from dtensor.frontends.stored.graphs import decode_graph
    from dtensor.frontends.stored.plans import decode_plan

    data = parse(text)
    kind = data.get("format") if isinstance(data, dict) else None
    if kind not in ("dtensor.graph", "dtensor.plan"):
        raise DTensorError(
            'this JSON is no saved graph or plan: its "format" is not "dtensor.graph" or "dtensor.plan"',
            "Write one with graph.save, plan.save, `dtensor convert` or `dtensor plan --save`.",
        )
    return decode_plan(data) if kind == "dtensor.plan" else decode_graph(data)
