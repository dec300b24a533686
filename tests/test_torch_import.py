"""The border of an exported program: names, sizes, state, errors, and PyTorch's placements."""

import copy
import io
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

import dtensor as dt
from tests.torch_support import MESH, Function, assert_close, gradients_of, partition

X = torch.arange(24.0).reshape(6, 4).sin()


def reloaded(exported):
    torch.export.save(exported, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


class Nested(nn.Module):
    def forward(self, pair, times, *, named):
        return {"sum": pair[0] * times + pair[1], "rest": (named["a"], None)}


def test_arguments_are_named_and_nested_as_in_forward():
    graph = dt.from_torch(torch.export.export(Nested(), ([X, X + 1], 3), {"named": {"a": X + 2}}))
    assert [x.name for x in graph.inputs] == ["pair.0", "pair.1", "named.a"]
    got = graph.run([X, X + 1], {"a": X + 2})
    assert got["rest"][1] is None
    assert_close([got["sum"], got["rest"][0]], [4 * X + 1, X + 2])


@pytest.fixture(scope="module")
def dynamic():
    model, rows = (
        Function(lambda x, y: (x.reshape(x.shape[0] * 2, 2) / x.shape[0], y[1:] + x)),
        torch.export.Dim("n", max=40),
    )
    return model, torch.export.export(model, (X, torch.ones(7, 4)), dynamic_shapes=[({0: rows}, {0: rows + 1})])


@pytest.mark.parametrize("shapes", [{"inputs_0": (9, 4)}, {"*1": (10, 4)}])
def test_dynamic_dimensions_take_their_sizes_from_shapes(dynamic, shapes):
    x, y = torch.randn(9, 4), torch.randn(10, 4)
    program = partition(dt.from_torch(dynamic[1], shapes), {"inputs_0": ["data", None]})
    assert_close(program.run(x, y), dynamic[0](x, y))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({}, "dynamic shape"),
        ({"inputs_0": (9, 5)}, "cannot be"),
        ({"inputs_0": (9,)}, "cannot be"),
        ({"inputs_*": (9, 4)}, "cannot be"),
        ({"inputs_0": (41, 4)}, "to 40"),
        ({"z": (9, 4)}, "no input is named"),
    ],
)
def test_bad_shapes_are_refused(dynamic, shapes, message):
    with pytest.raises(dt.DTensorError, match=message):
        dt.from_torch(dynamic[1], shapes)


@pytest.mark.parametrize("strict", [False, True])
def test_shapes_must_take_the_branches_that_the_export_took(strict):
    model = Function(lambda x, scale: x * scale if x.shape[0] % 2 else x + 1)
    dims = [({0: torch.export.Dim.AUTO}, None)]
    exported = torch.export.export(model, (X, 3), dynamic_shapes=dims, strict=strict)
    exported.example_inputs = None
    assert_close(dt.from_torch(exported, {"*": (4, 4)}).run(X[:4]), model(X[:4], 3))
    with pytest.raises(dt.DTensorError, match=r"break a condition.*% 2 == 0"):
        dt.from_torch(exported, {"*": (5, 4)})


def test_one_example_for_two_arguments_is_refused():
    with pytest.raises(dt.DTensorError, match="inputs_0 and inputs_1 were one tensor"):
        dt.from_torch(torch.export.export(Function(torch.sub), (X, X)))


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(3), nn.InstanceNorm1d(6, track_running_stats=True)])
def test_mutated_buffers_are_variables(norm):
    model = nn.Sequential(nn.Linear(4, 3), norm).train()
    graph = dt.from_torch(torch.export.export(copy.deepcopy(model), (X,)))
    program = partition(graph, {"input": ["data", None]})
    for x in (X, X * 3):
        assert_close(program.run(x), model(x))
    for name, buffer in model.named_buffers():
        held = graph.bound[name]
        assert_close(held.numpy() if isinstance(held, dt.Variable) else held, buffer)


def test_dropout_is_new_in_each_run_the_same_in_each_layout_and_shared_with_its_gradient():
    model = Function(lambda w: ((y := nn.functional.dropout(w, 0.25)).sum(), y), torch.ones(40, 50))
    exported = torch.export.export(model, ())
    first, second = (
        partition(dt.from_torch(exported, gradients=True), {"w0": spec}) for spec in (["data", None], [None, "model"])
    )
    (_, kept), gradients = first.run()
    assert set(np.unique(kept)) == {0, np.float32(4 / 3)} and abs((kept == 0).mean() - 0.25) < 0.04
    assert (gradients["w0"] == kept).all() and (second.run()[0][1] == kept).all()
    assert (first.run()[0][1] != kept).any()
    assert (dt.from_torch(exported, seed=1).run()[1] != dt.from_torch(exported, seed=2).run()[1]).any()


def test_gradients_respect_no_grad_and_frozen_parameters():
    def loss(a, b, frozen, unused):
        with torch.no_grad():
            scale = a * b
        return (a * scale * frozen + b).sum()

    model = Function(loss, X, X + 1, X + 2, X)
    want = gradients_of(model(), model)
    model.w2.requires_grad_(False)
    _, got = dt.from_torch(torch.export.export(model, ()), gradients=True).run()
    assert list(got) == ["w0", "w1", "w3"]
    assert_close(got, {name: want[name] for name in got})


def beside_a_write(w):
    with torch.no_grad():
        scale = w * 3
    doubled = w * 2
    doubled[0] = 0
    return scale * doubled


def after_an_idle_cast(w):
    h = w * 2
    with torch.no_grad():
        peak, copied = h.float().abs().max(), h.T.contiguous()
    return h / peak * copied.T


def detached_in_place(w):
    return (w * 3).detach_() * w


def written_while_untracked(w):
    target = (w * 3).detach()
    target[0] = 0
    with torch.no_grad():
        target.mul_(w)
    return target * w


def after_a_metric(w):
    h, g = w * 2, w.sin()
    with torch.no_grad():
        error = nn.functional.mse_loss(h, g)
    return h * g * error


def after_an_idle_cast_in_autocast(w):
    h = w * 2
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        scale = h.float().sin()
    return h * scale


def with_a_mask_like_it(w):
    mask = torch.zeros_like(w)
    with torch.no_grad():
        mask[:, 0] = 1
    return mask * w


def written_in_a_copy(w):
    copied = w.detach().T.reshape(-1)
    copied[0] = 3
    return copied.reshape(6, 4) * w


STOPPING = [written_in_a_copy, beside_a_write, after_an_idle_cast, detached_in_place, written_while_untracked]
STOPPING += [after_a_metric, after_an_idle_cast_in_autocast, with_a_mask_like_it]


@pytest.mark.parametrize(("function", "is_saved"), [*((f, False) for f in STOPPING), (after_an_idle_cast, True)])
def test_gradients_stop_where_autograd_stops_them(function, is_saved):
    model = Function(lambda w: function(w).sum(), X)
    exported = torch.export.export(model, ())
    exported = reloaded(exported) if is_saved else exported
    before = str(exported)
    assert_close(dt.from_torch(exported, gradients=True).run()[1], gradients_of(model(), model))
    assert str(exported) == before


def clamped(w):
    with torch.no_grad():
        w.clamp_(-0.5, 0.5)
    return w


def rounded(w):
    w.detach().round_()
    return w


def added_to_a_detached_one(w):
    total = (w * 3).detach()
    total += w
    return total


def zeroed_through_views(w):
    w.detach().reshape(4, 6).unbind()[1].zero_()
    return w


def given_as_out(w):
    with torch.no_grad():
        torch.sin(X, out=w)
    return w


@pytest.mark.parametrize(
    ("write", "is_saved"),
    [*((f, False) for f in [clamped, rounded, added_to_a_detached_one, given_as_out]), (zeroed_through_views, True)],
)
def test_a_write_that_autograd_does_not_see_is_refused(write, is_saved):
    exported = torch.export.export(Function(lambda w: write(w * 2).sum(), X), ())
    exported = reloaded(exported) if is_saved else exported
    with pytest.raises(dt.DTensorError, match="a tensor that needs a gradient"):
        dt.from_torch(exported, gradients=True)


def test_writes_inside_vmap_are_refused_with_gradients():
    exported = torch.export.export(Function(lambda w: torch.vmap(rounded)(w * 2).sum(), X), ())
    with pytest.raises(dt.DTensorError, match="vmap beside"):
        dt.from_torch(exported, gradients=True)


def test_two_parameters_on_one_memory_each_have_a_gradient():
    model = Function(lambda a, b: (a * a * b).sum(), X, X)
    model.w1.data = model.w0.data
    assert_close(dt.from_torch(torch.export.export(model, ()), gradients=True).run()[1], gradients_of(model(), model))


def test_top_k_puts_a_computed_nan_first():
    model, x = Function(lambda x: (x / x).topk(1).indices), torch.tensor([1.0, 0, 2])
    assert_close(dt.from_torch(torch.export.export(model, (x,))).run(x), model(x))


def test_missing_ops_are_listed_at_once_with_their_modules():
    steps = {"first": torch.special.i0, "second": torch.linalg.matrix_exp, "third": torch.nonzero}
    model = nn.Sequential()
    for name, step in steps.items():
        model.add_module(name, Function(step))
    with pytest.raises(dt.DTensorError, match=r"(?s)i0.*in first.*matrix_exp.*in second.*nonzero.*data.*in third"):
        dt.from_torch(torch.export.export(model, (X[:4],)))


def test_misuse_is_explained():
    with pytest.raises(dt.DTensorError, match="takes an ExportedProgram"):
        dt.from_torch(nn.ReLU())
    exported = torch.export.export(nn.Linear(4, 2, bias=False, device="meta"), (X.to("meta"),))
    with pytest.raises(dt.DTensorError, match="scalar loss"):
        dt.from_torch(exported, gradients=True)
    graph = dt.from_torch(exported)
    with pytest.raises(dt.DTensorError, match="weight was on the meta device"):
        partition(graph, {"input": ["data", None]}).run(X)
    graph.bound["weight"] = X[:2].numpy()
    assert_close(graph.run(X), X @ X[:2].T)


def test_a_saved_program_imports():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    assert_close(dt.from_torch(reloaded(torch.export.export(model, (X,)))).run(X), model(X))


def test_strides_into_a_slice_are_refused_in_a_saved_program():
    exported = torch.export.export(Function(lambda x: x[1:].as_strided((2, 3), (1, 1), 3)), (X,))
    with pytest.raises(dt.DTensorError, match="of a view"):
        dt.from_torch(reloaded(exported))


def chunk(x, count, dim, index):
    """As PyTorch's Shard does."""
    parts = x.chunk(count, dim)
    return parts[index] if index < len(parts) else x.narrow(dim, 0, 0)


@pytest.mark.parametrize("placements", [*itertools.product([Shard(0), Shard(1), Replicate()], repeat=2)])
def test_placements_give_each_device_the_same_elements(placements):
    x = torch.arange(56.0).reshape(8, 7)
    layout = dt.from_placements(placements, MESH, x.shape)
    assert dt.to_placements(layout, x.shape) == placements
    for place, ours in zip(np.ndindex(*MESH.shape), dt.unpack(x.numpy(), layout), strict=True):
        theirs = x
        for placement, count, index in zip(placements, MESH.shape, place, strict=True):
            theirs = chunk(theirs, count, placement.dim, index) if placement.is_shard() else theirs
        assert (ours[tuple(map(slice, theirs.shape))] == theirs.numpy()).all()


def test_partial_placements():
    layout = dt.Layout(["model"], MESH, ["data"], "max")
    assert dt.to_placements(layout, [4]) == (Partial("max"), Shard(0))
    assert dt.from_placements([Partial("max"), Shard(-1)], MESH, [4]) == layout


@pytest.mark.parametrize(
    ("entry", "size", "reason"),
    [(("y", "x"), 8, "order"), (("x", "y"), 10, "other blocks"), ("y:(1)2", 8, "part of an axis"), (dt.ANY, 8, "open")],
)
def test_layouts_with_no_equal_are_refused(entry, size, reason):
    with pytest.raises(dt.DTensorError, match=reason):
        dt.to_placements(dt.Layout([entry], dt.Mesh({"x": 2, "y": 4})), [size])


@pytest.mark.parametrize(
    "placements", [[Shard(0)], [Shard(1), Replicate()], [Partial("avg"), Replicate()], [Partial("max"), Partial()]]
)
def test_placements_with_no_equal_are_refused(placements):
    with pytest.raises(dt.DTensorError):
        dt.from_placements(placements, MESH, [8])
