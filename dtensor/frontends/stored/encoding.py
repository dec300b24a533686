"""Turns graphs into the plain data of their records."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from dtensor.ir.graph import Graph
from dtensor.ir.ops import Block, Cluster, Op, Value
from dtensor.ir.trees import Tree
from dtensor.passes.rewriting.refine import Deferred
from dtensor.variable import Variable
from expanders.core.body import Body
from expanders.core.signature import Literal, Signature
from layouts import Array, Axis, DTensorError, Layout, Mesh, TensorType

K = TypeVar("K", bound=Hashable)
Data = dict[str, Any]


class Table(Generic[K]):
    """Numbers things as they are first seen. A row comes after the rows that it refers to."""

    def __init__(self, encode: Callable[[K], Any]) -> None:
        self.rows: list[Any] = []
        self._encode = encode
        self._indices: dict[K, int] = {}

    def __call__(self, thing: K | None) -> int | None:
        if thing is None:
            return None
        if thing not in self._indices:
            self.rows.append(self._encode(thing))
            self._indices[thing] = len(self.rows) - 1
        return self._indices[thing]


def compact(**fields: Any) -> Data:
    """Without the fields that are empty, which is their default."""
    return {key: value for key, value in fields.items() if value or value == 0}


class Encoder:
    def __init__(self) -> None:
        self.meshes, self.layouts = Table(self._mesh), Table(self._layout)
        self.signatures, self.clusters = Table(self._signature), Table(self._cluster)
        self.locations: Table[Any] = Table(list)
        self.numbers: dict[Value, int] = {}  # in the graph that was encoded last

    def tables(self) -> Data:
        return {name: getattr(self, name).rows for name in ("meshes", "layouts", "signatures", "locations", "clusters")}

    def graph(self, graph: Graph) -> Data:
        numbers = self.numbers = {}
        body = self._block(graph.body)
        functions = {
            name: {"body": self._block(function.body), "attributes": self._attributes(function.attributes)}
            for name, function in graph.functions.items()
        }
        return {"name": graph.name, "body": body} | compact(
            mesh=self.meshes(graph.mesh),
            functions=functions,
            labels={number: x.label for x, number in numbers.items() if x.label},
            names={name: numbers.get(x, str(x.type)) for name, x in graph.names.items()},
            annotations={name: self.layouts(layout) for name, layout in graph.annotations.items()},
            same_layout=graph.same_layout,
            bound={name: self._bound(data) for name, data in graph.bound.items()},
            in_tree=self._tree(graph.in_tree),
            out_tree=self._tree(graph.out_tree),
            next_id=graph.next_id,
        )

    def _define(self, x: Value) -> int:
        return self.numbers.setdefault(x, len(self.numbers))

    def _block(self, block: Block) -> Data:
        args = [(self._define(x), str(x.type)) for x in block.args]
        ops = [self._op(op) for op in block.ops]
        return {"args": args, "ops": ops, "results": [self.numbers[x] for x in block.results]}

    def _op(self, op: Op) -> Data:
        try:
            signature = self.signatures(op.sig)
        except DTensorError as error:
            raise error.at(op.place) from None
        return compact(
            id=op.id,
            signature=signature,
            operands=[self.numbers[x] for x in op.operands],
            regions=[self._block(region) for region in op.regions],
            results=[self._define(x) for x in op.results],
            location=self.locations(op.location),
            cluster=self.clusters(op.cluster),
        )

    def _signature(self, sig: Signature) -> Data:
        if isinstance(sig.expander, Deferred):
            raise DTensorError(
                f"{sig.kind} waits for its shapes, so it cannot be saved", "Load with shapes= or --shape."
            )
        operands, results = ([str(t) for t in types] for types in (sig.operands, sig.results))
        return compact(kind=sig.kind, attrs=self._attributes(sig.attrs), operands=operands, results=results)

    def _mesh(self, mesh: Mesh) -> Data:
        devices = None if isinstance(mesh.devices, range) else mesh.devices
        local = {} if mesh.local_devices is None else {"local_devices": mesh.local_devices}
        return {"axes": mesh.sizes, **compact(devices=devices, name=mesh.name), **local}

    def _layout(self, layout: Layout) -> Data:
        return {"mesh": self.meshes(layout.mesh), "dims": [list(map(str, axes)) for axes in layout.dims]} | compact(
            open=layout.open,
            partial=list(map(str, layout.partial)),
            reduction=layout.reduction,
            replicated=list(map(str, layout.replicated)),
            marks=layout.marks,
        )

    def _cluster(self, cluster: Cluster) -> Data:
        attributes = self._attributes(cluster.attributes)
        return compact(mesh=self.meshes(cluster.mesh), device=cluster.device, attributes=attributes)

    def _tree(self, tree: Tree) -> Data:
        return compact(
            kind=tree.kind,
            children=[self._tree(child) for child in tree.children],
            keys=self.attribute(tree.keys),
            named_tuple=tree.named_tuple and tree.named_tuple.__name__,
        )

    def _bound(self, data: Any) -> Data:
        if not isinstance(data, Variable):
            return _array(np.asarray(data))
        contents = None if data.contents is None else _array(data.numpy())
        layout = self.layouts(data.layout)
        return compact(type=str(data.type), status=int(data.status), name=data.name, layout=layout, contents=contents)

    def _attributes(self, attributes: Mapping[str, Any]) -> Data:
        return {key: self.attribute(value) for key, value in attributes.items()}

    def attribute(self, value: Any) -> Any:
        match value:
            case np.generic():
                return _array(np.asarray(value), "scalar")
            case float() if not math.isfinite(value):
                return {"tag": "float", "text": str(value)}
            case None | bool() | int() | float() | str():
                return value
            case complex():
                return {"tag": "complex", "text": str(value)}
            case bytes():
                return {"tag": "bytes", "text": value.hex()}
            case np.dtype():
                return {"tag": "dtype", "text": value.name}
            case TensorType():
                return {"tag": "type", "text": str(value)}
            case Literal():
                return _array(value.array)
            case Layout():
                return {"tag": "layout", "index": self.layouts(value)}
            case Mesh():
                return {"tag": "mesh", "index": self.meshes(value)}
            case Axis():
                return {"tag": "axis", "mesh": self.meshes(value.mesh), "name": str(value)}
            case Body():
                steps = [(self.signatures(sig), operands) for sig, operands in value.steps]
                return {"tag": "body", "args": [x.name for x in value.args], "steps": steps, "results": value.results}
            case tuple() if type(value) is tuple:
                return [self.attribute(item) for item in value]
            case list():
                return {"tag": "list", "items": self.attribute(tuple(value))}
            case frozenset():
                return {"tag": "set", "items": self.attribute(tuple(sorted(value, key=repr)))}
            case dict():
                return {"tag": "dict", "items": self.attribute(tuple(value.items()))}
        raise DTensorError(
            f"an attribute of type {type(value).__name__} cannot be saved",
            "Give attributes as numbers, strings, dtypes, layouts and plain tuples of them.",
        )


def _array(array: Array, tag: str = "literal") -> Data:
    tensor = TensorType(array.shape, array.dtype)
    return {"tag": tag, "type": str(tensor), "base64": base64.b64encode(array.astype(tensor.dtype).tobytes()).decode()}
