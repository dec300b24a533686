"""Builds graphs from validated records. Nothing in a file is run or imported, and the result is verified."""

from __future__ import annotations

import base64
import collections
import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from dtensor.frontends.stored import records
from dtensor.ir.graph import Graph
from dtensor.ir.ops import Block, Cluster, Function, Location, Value, new_op, new_value
from dtensor.ir.trees import Tree
from dtensor.limits import MAX_NESTING, MAX_RANK
from dtensor.variable import Variable
from expanders.core.body import Body
from expanders.core.signature import Literal, Signature, require, signature
from expanders.core.template import Local, LocalEmitter
from expanders.resources import Status
from layouts import ANY, Array, DTensorError, Layout, Mesh, ResourceType, TensorType
from layouts.types import as_dtype

T = TypeVar("T")
REMEDY = "Correct the file, or save it again."
_MISFITS = (ArithmeticError, AssertionError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


@contextlib.contextmanager
def consistent() -> Iterator[None]:
    """Records can each be valid and still not fit together, and shape rules assume attributes of the right kinds."""
    try:
        yield
    except _MISFITS as error:
        raise DTensorError(f"the parts of the file do not fit together ({error})", REMEDY) from None


def row(table: Sequence[T], index: int, what: str) -> T:
    if index >= len(table):
        raise DTensorError(f"there is no {what} {index}", REMEDY)
    return table[index]


@functools.lru_cache(maxsize=4096)
def tensor_type(text: str) -> TensorType:
    parts = re.match(records.TYPE_PATTERN, text)
    require(parts and text.count(",") < MAX_RANK, f"{text[:80]!r} is not a type", REMEDY)
    assert parts
    shape = [None if size == "?" else int(size) for size in parts[3].split(",") if size]
    return (ResourceType if parts[1] else TensorType)(shape, parts[2])


_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "dtype": as_dtype,
    "type": tensor_type,
    "float": float,
    "complex": complex,
    "bytes": bytes.fromhex,
}
_CONTAINERS: dict[str, Callable[[Any], Any]] = {"list": list, "set": frozenset, "dict": dict}


class Decoder:
    def __init__(self, tables: records.Tables) -> None:
        self.meshes = [Mesh(x.axes, x.devices, x.name, x.local_devices) for x in tables.meshes]
        self.layouts = [self._layout(x) for x in tables.layouts]
        self.locations = [Location(*x) for x in tables.locations]
        self.signatures: list[Signature] = []
        for x in tables.signatures:
            operands, results = (tuple(map(tensor_type, types)) for types in (x.operands, x.results))
            self.signatures.append(signature(x.kind, operands, self._attributes(x.attrs), results))
        self.clusters = [Cluster(self._mesh(x.mesh), self._attributes(x.attributes), x.device) for x in tables.clusters]
        self.values: dict[int, Value] = {}  # of the graph that was decoded last

    def graph(self, record: records.GraphRecord, bound: dict[str, Any] | None = None) -> Graph:
        self.values = {}
        body = self._block(record.body, 0)
        functions = {
            name: Function(self._block(x.body, 0), self._attributes(x.attributes))
            for name, x in record.functions.items()
        }
        for number, label in record.labels.items():
            self.value(number).label = label
        names = {
            name: new_value(tensor_type(x), None, name) if isinstance(x, str) else self.value(x)
            for name, x in record.names.items()
        }
        inputs = {x.label: x for x in body.args if x.label}
        require(len(inputs) == len(body.args), "each input needs a label of its own", REMEDY)
        bound = bound or {name: self._bound(x) for name, x in record.bound.items()}
        require(bound.keys() <= inputs.keys(), "only inputs can be bound", REMEDY)
        graph = Graph(
            body,
            self._tree_for(record.in_tree, len(inputs) - len(bound)),
            self._tree_for(record.out_tree, len(body.results)),
            record.next_id,
            record.name,
            self._mesh(record.mesh),
            functions,
            names | inputs,
            {name: self.layout(index) for name, index in record.annotations.items()},
            bound,
            [tuple(group) for group in record.same_layout],
        )
        require(graph.in_tree.kind == "tuple", "in_tree must be a tuple of the arguments", REMEDY)
        graph.next_id = max([graph.next_id, *(op.id + 1 for op in graph.ops)])
        graph.verify()
        return graph

    def layout(self, index: int) -> Layout:
        return row(self.layouts, index, "layout")

    def value(self, number: int) -> Value:
        if number not in self.values:
            raise DTensorError(f"value {number} is used before it is defined", "List ops in order, with no cycle.")
        return self.values[number]

    def _define(self, number: int, x: Value) -> Value:
        if self.values.setdefault(number, x) is not x:
            raise DTensorError(f"value {number} is defined twice", REMEDY)
        return x

    def _block(self, record: records.BlockRecord, depth: int) -> Block:
        require(depth <= MAX_NESTING, f"regions nest over {MAX_NESTING} deep", "Flatten the program.")
        block = Block(self._define(number, new_value(tensor_type(text))) for number, text in record.args)
        for x in record.ops:
            op = new_op(
                row(self.signatures, x.signature, "signature"),
                [self.value(number) for number in x.operands],
                x.id,
                None if x.location is None else row(self.locations, x.location, "location"),
                None if x.cluster is None else row(self.clusters, x.cluster, "cluster"),
                tuple([self._block(region, depth + 1) for region in x.regions]),
            )
            if len(x.results) != len(op.results):
                raise DTensorError(f"it has {len(op.results)} results, not {len(x.results)}", REMEDY, op.place)
            for number, result in zip(x.results, op.results, strict=True):
                self._define(number, result)
            block.ops.append(op)
        block.results = [self.value(number) for number in record.results]
        return block

    def _mesh(self, index: int | None) -> Mesh | None:
        return None if index is None else row(self.meshes, index, "mesh")

    def _layout(self, x: records.LayoutRecord) -> Layout:
        spec: list[Any] = [[*axes, *[ANY] * (d in x.open)] for d, axes in enumerate(x.dims)]
        layout = Layout(spec, row(self.meshes, x.mesh, "mesh"), x.partial, x.reduction, x.replicated)
        return layout.marked(*x.marks) if x.marks else layout

    def _tree_for(self, record: records.TreeRecord | None, leaves: int) -> Tree:
        tree = self._tree(record) if record else Tree.flat(leaves)
        require(len(list(tree.paths())) == leaves, f"a tree does not have its {leaves} leaves", REMEDY)
        return tree

    def _tree(self, x: records.TreeRecord) -> Tree:
        keys = self.attribute(x.keys)
        has_keys, is_bare = x.kind == "dict" or x.named_tuple, x.kind in ("leaf", "none")
        fits = len(set(keys)) == len(keys) == (len(x.children) if has_keys else 0) and not (is_bare and x.children)
        require(fits, f"a tree's {x.kind} has the wrong keys or children", REMEDY)
        # The user's own class is never imported; one with its name and fields stands in.
        stand_in = collections.namedtuple(x.named_tuple, keys, rename=True) if x.named_tuple else None
        return Tree(x.kind, tuple(map(self._tree, x.children)), keys, stand_in)

    def _bound(self, x: records.ArrayRecord | records.VariableRecord) -> Any:
        if isinstance(x, records.ArrayRecord):
            return _array(x)
        held = tensor_type(x.type)
        variable = Variable(held.shape, held.dtype, None if x.layout is None else self.layout(x.layout), x.name)
        if x.contents:
            variable.load(_array(x.contents))
        require((x.status == Status.INITIALISED) == bool(x.contents), "a variable's status belies its contents", REMEDY)
        variable.status = Status(x.status)
        return variable

    def _attributes(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self.attribute(value) for key, value in attributes.items()}

    def attribute(self, x: Any) -> Any:
        match x:
            case list():
                return tuple(map(self.attribute, x))
            case records.ArrayRecord():
                return Literal(_array(x)) if x.tag == "literal" else _array(x).reshape(())[()]
            case records.TextRecord():
                return _FROM_TEXT[x.tag](x.text)
            case records.ReferenceRecord():
                return self.layout(x.index) if x.tag == "layout" else self._mesh(x.index)
            case records.AxisRecord():
                return row(self.meshes, x.mesh, "mesh").axis(x.name)
            case records.ItemsRecord():
                return _CONTAINERS[x.tag](self.attribute(x.items))
            case records.BodyRecord():
                return Body.build(map(as_dtype, x.args), functools.partial(self._replay, x))
        return x

    def _replay(self, body: records.BodyRecord, emit: LocalEmitter, *args: Local) -> list[Local]:
        values = list(args)
        for index, operands in body.steps:
            sig = row(self.signatures, index, "earlier signature")
            values.append(emit.op(sig.kind, *(values[i] for i in operands), **sig.attrs))
        return [values[i] for i in body.results]


def _array(record: records.ArrayRecord) -> Array:
    tensor, raw = tensor_type(record.type), base64.b64decode(record.base64, validate=True)
    require(tensor.is_static and len(raw) == tensor.nbytes, f"{len(raw):,} bytes do not fill {tensor}", REMEDY)
    return np.frombuffer(raw, tensor.dtype).reshape(tensor.shape)
