"""The public names of `dtensor`."""

import importlib as _importlib
import typing as _typing

from dtensor.backends.mpi import stop_ranks as stop_ranks
from dtensor.backends.rule_check import check_rule as check_rule
from dtensor.backends.xla import from_named_sharding as from_named_sharding
from dtensor.backends.xla import jit as jit
from dtensor.backends.xla import to_named_sharding as to_named_sharding
from dtensor.extension import register_op as register_op
from dtensor.frontends.load import load as load
from dtensor.frontends.load import load_plan as load_plan
from dtensor.frontends.networks import from_networkx as from_networkx
from dtensor.frontends.networks import to_networkx as to_networkx
from dtensor.frontends.numpy import name as name
from dtensor.frontends.numpy import relayout as relayout
from dtensor.frontends.numpy import scope as scope
from dtensor.frontends.numpy import trace as trace
from dtensor.frontends.numpy.control import cond as cond
from dtensor.frontends.numpy.control import fori_loop as fori_loop
from dtensor.frontends.numpy.control import scan as scan
from dtensor.frontends.numpy.control import switch as switch
from dtensor.frontends.numpy.control import while_loop as while_loop
from dtensor.frontends.numpy.functions import function as function
from dtensor.frontends.numpy.functions import on as on
from dtensor.frontends.numpy.functions import parallel_execute as parallel_execute
from dtensor.frontends.stablehlo import read_stablehlo as read_stablehlo
from dtensor.frontends.stablehlo.traced import call_module as call_module
from dtensor.frontends.torch import from_torch as from_torch
from dtensor.frontends.torch.placements import from_placements as from_placements
from dtensor.frontends.torch.placements import to_placements as to_placements
from dtensor.ir.builder import Builder as Builder
from dtensor.ir.graph import Graph as Graph
from dtensor.passes.expansion.expand import expand as expand
from dtensor.passes.planning.propagate import partition as partition
from dtensor.passes.planning.propagate import propagate as propagate
from dtensor.passes.planning.search import search as search
from dtensor.passes.rewriting.folding import folding as folding
from dtensor.passes.rewriting.simplify import simplify as simplify
from dtensor.passes.table import PASSES as PASSES
from dtensor.passes.table import run_pass as run_pass
from dtensor.plan import Plan as Plan
from dtensor.program import Program as Program
from dtensor.report.budget import assert_collectives as assert_collectives
from dtensor.report.budget import assert_cost as assert_cost
from dtensor.report.budget import assert_layouts as assert_layouts
from dtensor.report.dot import to_dot as to_dot
from dtensor.sharded import ShardedArray as ShardedArray
from dtensor.sharded import shard as shard
from dtensor.storage.checkpoint import load_checkpoint as load_checkpoint
from dtensor.storage.checkpoint import save_checkpoint as save_checkpoint
from dtensor.storage.reading import open_array as open_array
from dtensor.storage.reading import open_arrays as open_arrays
from dtensor.variable import Variable as Variable
from layouts import ANY as ANY
from layouts import UNSHARDED as UNSHARDED
from layouts import CheckError as CheckError
from layouts import DTensorError as DTensorError
from layouts import Layout as Layout
from layouts import Mesh as Mesh
from layouts import ResourceType as ResourceType
from layouts import TensorType as TensorType
from layouts.shards import pack as pack
from layouts.shards import unpack as unpack
from layouts.strings import parse_layout as parse_layout
from layouts.strings import parse_mesh as parse_mesh

# These need pydantic, which is slow to import, so they load on first use.
_LAZY = {"Hardware": "dtensor.hardware", "Link": "dtensor.hardware", "diff": "dtensor.report.diff"}

if _typing.TYPE_CHECKING:
    from dtensor.hardware import Hardware as Hardware
    from dtensor.hardware import Link as Link
    from dtensor.report.diff import diff as diff
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'dtensor' has no attribute {name!r}")
        return getattr(_importlib.import_module(_LAZY[name]), name)

    # Hidden from type checkers, which would take a computed list for an empty one.
    __all__ = [name for name in (*dir(), *_LAZY) if not name.startswith("_")]
