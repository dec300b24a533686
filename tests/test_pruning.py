"""The shortcuts that keep planning quick change no plan's bytes."""

import functools
import gc
import random
import weakref

import numpy as np
import pytest

import dtensor as dt
from dtensor.passes.planning import candidates, propagate, spread
from expanders.core.factors import FactorExpander
from expanders.core.options import Options, join
from expanders.core.signature import signature
from tests.random_programs import NUMPY_STEPS, program, random_inputs
from tests.support import random_layout, random_mesh

MESH = dt.Mesh({"data": 2, "model": 4})


def gated_mlp(x, gate, up, down):
    h = x @ gate
    return (h / (1 + np.exp(-h)) * (x @ up)) @ down


def random_graph(seed):
    rng = random.Random(seed)
    steps = [(rng.choice(NUMPY_STEPS), rng.randrange(2**32)) for _ in range(4)]
    graph, mesh = dt.trace(program(np, steps), *random_inputs(seed)), random_mesh(rng)
    for value in graph.inputs:
        graph.annotate(value.name, random_layout(rng, mesh, len(value.shape)))
    return graph


LAYERS = [
    lambda x, y, w: x @ w,
    lambda x, y, w: np.tanh(x) * y,
    lambda x, y, w: x + y @ w.T,
    lambda x, y, w: x - x.mean(1, keepdims=True),
    lambda x, y, w: x * y.sum(0),
    lambda x, y, w: np.roll(x, 1, 1),
    lambda x, y, w: x.reshape(64, 4, 8).max(2).repeat(8, 1),
    lambda x, y, w: x @ (y.T @ x),
]


def random_network(seed):
    """Layers on a batch that is split, with weights in any layout."""
    rng = random.Random(seed)

    def network(x, w):
        values = [x]
        for layer in rng.choices(LAYERS, k=6):
            values.append(layer(values[-1], rng.choice(values), w))
        return values[-1]

    graph = dt.trace(network, dt.TensorType((64, 32)), dt.TensorType((32, 32)))
    batch = dt.Layout(["data", None], MESH)
    weight = dt.Layout(rng.choice([[None, None], [None, "model"], ["model", None], ["data", "model"]]), MESH)
    return graph.annotate("x", batch).annotate("out0", batch).annotate("w", weight)


def weighed(plan):
    return sum(len(offered.strategies) for offered in plan.candidates.values())


def test_an_axis_with_one_place_leaves_nothing_to_weigh():
    graph = dt.trace(gated_mlp, *[dt.TensorType(shape) for shape in [(64, 32), (32, 128), (32, 128), (128, 32)]])
    specs = {"x": ["data", None], "gate": [None, "model"], "up": [None, "model"], "down": ["model", None]}
    graph.annotate_all((name, dt.Layout(spec, MESH)) for name, spec in (specs | {"out0": ["data", None]}).items())
    plan = dt.propagate(graph)
    assert weighed(plan) == len(plan.candidates)
    assert [(c.kind, c.wire_bytes) for c in dt.expand(plan).collectives] == [("all_reduce", 1.5 * 32 * 32 * 4)]


def test_firm_axes_cost_no_bytes(monkeypatch):
    graphs = [random_network(seed) for seed in range(60)]
    pruned = [dt.propagate(graph) for graph in graphs]
    monkeypatch.setattr(candidates, "firm_axes", lambda *_: {})
    full = [dt.propagate(graph) for graph in graphs]
    assert sum(map(weighed, pruned)) < sum(map(weighed, full))
    assert [dt.expand(plan).cost.wire_bytes for plan in pruned] == [dt.expand(plan).cost.wire_bytes for plan in full]


@pytest.mark.parametrize("seed", range(40))
def test_elementwise_ops_answer_as_their_factor_rule_would(seed):
    rng, array, scalar = random.Random(seed), dt.TensorType((8, 8, 8)), dt.TensorType(())
    mesh = random_mesh(rng)
    sig = signature("clamp", (rng.choice([array, scalar]), array, rng.choice([array, scalar])), {})
    options = tuple(
        functools.reduce(join, [Options.exactly(random_layout(rng, mesh, x.rank).reduced()) for _ in range(2)])
        for x in sig.operands + sig.results
    )
    quick, general = sig.expander, FactorExpander("clamp", sig.expander.infer, rule=sig.expander.rule)
    assert quick.settled_options(sig, mesh, options) == general.settled_options(sig, mesh, options)
    firm = quick.steady_axes(sig, options)
    assert firm == general.steady_axes(sig, options)
    for bits in (0, firm):
        offered = [set(x.offers(sig, mesh, options, True, bits)[0]) for x in (quick, general)]
        assert offered[0] == offered[1] != set()


def momentum_step(w, m, x, rate):
    gradient = x.T @ (x @ w)
    m = 0.9 * m + gradient
    return w - rate.sum() * m, m


@pytest.mark.parametrize("spec", [["data", None], [None, "model"], ["model", "data"]])
def test_an_anchored_update_sends_what_a_settled_one_does(monkeypatch, spec):
    arrays = [np.random.default_rng(0).normal(size=shape) for shape in [(16, 16), (16, 16), (32, 16), (8,)]]
    graph = dt.trace(momentum_step, *arrays)
    specs = dict.fromkeys(["w", "m", "out*"], spec) | {"x": ["data", None], "rate": ["model"]}
    graph.annotate_all((name, dt.Layout(spec, MESH)) for name, spec in specs.items())
    anchored = dt.partition(graph)
    anchored.check(*arrays)
    assert propagate.find_anchors(anchored.plan.flow).settled
    monkeypatch.setattr(propagate, "find_anchors", lambda flow: ({}, flow.nodes))
    settled = dt.partition(graph)
    assert anchored.cost.wire_bytes == settled.cost.wire_bytes


def test_a_price_is_what_the_expansion_sends():
    priced = 0
    for seed in range(60):
        for node, offered in dt.propagate(random_graph(seed)).candidates.items():
            if node.sig.kind in ("slice", "pad", "concatenate", "splice"):
                for strategy in offered.strategies:
                    sent = node.sig.expander.template(node.sig, strategy).traffic
                    assert node.sig.expander.price(node.sig, strategy).traffic == sent
                    priced += bool(sent)
    assert priced > 20


def test_a_value_that_is_gathered_anyway_is_reduced_from_that_copy():
    mesh = dt.Mesh({"d": 8})
    graph = dt.trace(lambda x: (x, x.sum(0), x.max(0)), dt.TensorType((16, 4096)))
    graph.annotate("x", dt.Layout(["d", None], mesh)).annotate("out0", dt.Layout([None, None], mesh))
    assert dt.partition(graph).cost.wire_bytes == 7 * 2 * 4096 * 4


def test_sharded_weights_are_gathered_without_weighing_the_activations(monkeypatch):
    def stack(x, gate, up, down):
        for weights in zip(gate, up, down, strict=True):
            x = x + gated_mlp(x, *weights)
        return x

    wide, narrow = [dt.TensorType((32, 128))] * 6, [dt.TensorType((128, 32))] * 6
    graph = dt.trace(stack, dt.TensorType((512, 32)), wide, wide, narrow)
    specs = {"x": ["data", None], "gate": ["data", "model"], "up": ["data", "model"], "down": ["model", "data"]}
    graph.annotate_all((name, dt.Layout(spec, MESH)) for name, spec in (specs | {"out0": ["data", None]}).items())
    pruned = dt.partition(graph)
    monkeypatch.setattr(spread, "find_weights", lambda *_: {})
    full = dt.partition(graph)
    assert 1.5 * weighed(pruned.plan) < weighed(full.plan)
    assert pruned.cost.wire_bytes == full.cost.wire_bytes == 6 * (3 * 16 * 32 * 4 + 1.5 * 256 * 32 * 4)


def test_a_graph_that_is_gone_leaves_no_signature():
    graph = dt.trace(momentum_step, *[dt.TensorType(shape) for shape in [(14, 14), (14, 14), (34, 14), (8,)]])
    plan = dt.partition(graph.annotate("[wm]", row := dt.Layout(["data", None], MESH)).annotate("out*", row)).plan
    signatures = [weakref.ref(node.sig) for node in plan.flow.nodes if (14, 14) in [x.shape for x in node.results]]
    del graph, plan
    gc.collect()
    assert signatures and not any(ref() for ref in signatures)
