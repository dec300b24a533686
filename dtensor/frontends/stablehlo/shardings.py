"""Shardy's meshes and shardings, as Meshes and Layouts."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from dtensor.frontends.stablehlo import tilings
from dtensor.frontends.stablehlo.literals import unquote
from dtensor.frontends.stablehlo.tokens import STRING
from expanders.core.signature import require
from layouts import ANY, DTensorError, Layout, Mesh
from layouts.errors import did_you_mean

_SYMBOL = rf"(?:{STRING}|[\w$.-]++)"
_INSIDE = rf'(?:[^<>"]++|{STRING})*+'
_PRETTY_MESH = re.compile(rf"sdy\.mesh\s++@({_SYMBOL})\s*+=\s*+<({_INSIDE})>")
_GENERIC_MESH = re.compile(rf"#sdy\.mesh<({_INSIDE})>,\s*+sym_name\s*+=\s*+({STRING})")
_SEVERAL = re.compile(r"mhlo\.num_(?:partitions|replicas)\s*+=\s*+(?!1\b)")
_MESH_AXIS = re.compile(rf"({STRING})\s*+=\s*+(-?[0-9]{{1,18}})")
_DEVICE_IDS = re.compile(r"device_ids\s*+=\s*+\[([^\]]*+)")
_AXES = rf'\{{((?:[^{{}}"]++|{STRING})*+)\}}'
_SHARDING = re.compile(rf'<(?:@({_SYMBOL})|mesh<({_INSIDE})>)\s*+,\s*+\[((?:[^\]"]++|{STRING})*+)\](.*)>')
_DIMENSION = re.compile(_AXES)
_AXIS = re.compile(rf"({STRING})(:\([0-9]+\)[0-9]+)?|\?")
_AXIS_SET = re.compile(rf"(replicated|unreduced)\s*+=\s*+(\w*+){_AXES}")


class Meshes:
    """The meshes of one module. `main` is the largest; layouts on the others move onto it where they can."""

    def __init__(self, text: str) -> None:
        declared = [found.groups() for found in _PRETTY_MESH.finditer(text) if not _in_comment(found)]
        declared = declared or [found.groups()[::-1] for found in _GENERIC_MESH.finditer(text)]
        self._named = {unquote(name): _mesh(axes) for name, axes in declared}
        meshes = [mesh for mesh in self._named.values() if mesh]
        self.main = max(meshes, key=lambda mesh: (mesh.size, len(mesh.axes))) if meshes else tilings.mesh_for(text)
        self.is_one_device = bool(self.main and self.main.size == 1 and not _SEVERAL.search(text))
        self._layouts: dict[tuple[str, int], Layout | None] = {}

    def annotated(self, attrs: Mapping[str, Any], ranks: list[int]) -> list[Layout | None]:
        """The layout that the attributes give to each of the values with these ranks."""
        given = attrs.get("sdy.sharding") or attrs.get("mhlo.sharding")
        if not given or not ranks:
            return [None] * len(ranks)
        if len(ranks) == 1 and isinstance(given, str) and given[0] == "<":
            return [self.layout(given, ranks[0])]
        texts = given if isinstance(given, tuple) else tilings.split_tuple(str(given), len(ranks))
        if len(texts) != len(ranks):
            raise DTensorError(f"{len(texts)} shardings are given for {len(ranks)} values", "Give one each.")
        return list(map(self.layout, map(str, texts), ranks))

    def layout(self, text: str, rank: int) -> Layout | None:
        """The layout of a sharding in either notation, or None if it says nothing."""
        if (text, rank) not in self._layouts:
            layout = tilings.layout_of(text, rank, self.main) if text.startswith("{") else self.as_written(text)
            if layout and layout.rank != rank:
                raise DTensorError(
                    f"the sharding {text} does not fit rank {rank}", "Give one entry for each dimension."
                )
            if layout:
                self.main = self.main or layout.mesh
                layout = tilings.moved_onto(self.main, layout)
            self._layouts[text, rank] = layout
        return self._layouts[text, rank]

    def as_written(self, text: str) -> Layout | None:
        """An sdy sharding on the mesh that it names. Priorities are dropped, since cost decides here."""
        match = _SHARDING.fullmatch(text)
        if not match:
            raise DTensorError(f"{text[:80]} is not a sharding", 'Write one like <@mesh, [{"data"}, {}]>.')
        if match[1] and unquote(match[1]) not in self._named:
            raise DTensorError(f"there is no mesh @{match[1]}", did_you_mean(match[1], self._named) or "Declare it.")
        mesh = self._named[unquote(match[1])] if match[1] else _mesh(match[2])
        spec = [axis_names(entry) for entry in _DIMENSION.findall(match[3])]
        if mesh is None:
            require(all(names in ([], [ANY]) for names in spec), f"{text} names an axis of an empty mesh", "Drop it.")
            return Layout(spec, self.main) if self.main and spec and [ANY] not in spec else None
        sets = {kind: (axis_names(axes), reduction) for kind, reduction, axes in _AXIS_SET.findall(match[4])}
        partial, reduction = sets.get("unreduced", ([], ""))
        return Layout(spec, mesh, partial, reduction or "sum", sets.get("replicated", ([], ""))[0])


def axis_names(text: str) -> list[Any]:
    return [unquote(name) + part if name else ANY for name, part in _AXIS.findall(text)]


def _in_comment(found: re.Match[str]) -> bool:
    before = found.string[max(found.start() - 200, 0) : found.start()]
    return "//" in before.rpartition("\n")[2]


def _mesh(text: str) -> Mesh | None:
    """None for a mesh with no axes, which stands for any devices or for one."""
    axes = [(unquote(name), int(size)) for name, size in _MESH_AXIS.findall(text)]
    require(len(dict(axes)) == len(axes), f"the mesh <{text}> names an axis twice", "Rename one.")
    ids = _DEVICE_IDS.search(text)
    return Mesh(dict(axes), tilings.numbers(ids[1]) if ids else None) if axes else None
