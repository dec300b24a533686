"""What every engine must do alike. The ranks of each size are launched once, for all of these."""

import json
import random

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import dtensor as dt
from dtensor.backends.engines import run_sharded
from dtensor.storage.reading import open_inputs
from tests.engine_support import DTYPES, counting, mlp, mlp_case, planned
from tests.support import random_layout

MESH = dt.Mesh({"data": 2, "model": 2})
SHUFFLED = dt.Mesh({"data": 2, "model": 2}, devices=[7, 2, 9, 4])
LINE = dt.Mesh({"x": 4})

every_engine = pytest.mark.parametrize("engine", ["local", "mpi", "xla"])


@pytest.fixture(scope="module", autouse=True)
def _ranks():
    yield
    dt.stop_ranks()


@every_engine
@pytest.mark.parametrize("mesh", [MESH, SHUFFLED, dt.Mesh({"data": 2, "model": 4})], ids=repr)
def test_values_and_bytes(engine, mesh):
    program, args = mlp_case(mesh)
    np.testing.assert_allclose(program.run(*args, engine=engine), mlp(*args), atol=1e-5)
    program.check(*args, engine=engine)
    if engine != "xla":
        assert program.bytes_sent(*args, engine=engine) == program.cost.wire_bytes > 0


@every_engine
def test_every_collective_in_every_element_type(engine):
    rng, kinds = random.Random(0), set()
    for dtype in DTYPES:
        builder, arrays, layouts = dt.Builder(), [], {}
        for i, shape in enumerate([(), (5, 3), (4, 8), (8, 4), (1, 6), (0, 4), (256, 512)]):
            source = random_layout(rng, SHUFFLED, len(shape), partial=True)
            reduction = {"bool": "max", "complex128": "sum"}.get(dtype, source.reduction)
            layouts[f"x{i}"] = source.with_partial(source.partial, reduction)
            layouts[f"out{i}"] = random_layout(rng, SHUFFLED, len(shape))
            arrays.append(counting(shape, dtype))
            builder.input(f"x{i}", dt.TensorType(shape, dtype))
        graph = builder.finish(list(builder.body.args))
        for name, layout in layouts.items():
            graph.annotate(name, layout)
        program = dt.partition(graph)
        kinds |= {collective.kind for collective in program.collectives}
        results = run_sharded(program, arrays, engine, poisoned=True)
        assert engine == "xla" or round(results[0].home.sent) == program.cost.wire_bytes
        for result, array in zip(results, arrays, strict=True):
            np.testing.assert_array_equal(dt.pack(result.shards, result.layout, array.shape), array, strict=True)
    assert kinds == {"all_gather", "all_to_all", "all_reduce", "reduce_scatter", "collective_permute"}


def test_large_transposed_arrays_travel():
    x = counting((1204, 2052), "float64")
    program = planned(
        lambda x: dt.relayout(x.T + 1, dt.Layout([None, "x"], LINE)), x, out0=dt.Layout(["x", None], LINE)
    )
    np.testing.assert_array_equal(program.run(dt.shard(x, program.input_layouts[0], "mpi")), x.T + 1)


@pytest.mark.parametrize("engine", ["local", "mpi"])
def test_reductions_keep_nans_and_round_once(engine):
    x = np.array([[256, np.nan], [1, 0], [1, 5], [0, 0]], "bfloat16")
    builder = dt.Builder()
    graph = builder.finish([builder.input(name, dt.TensorType((2,), x.dtype)) for name in ("sum", "max")])
    for i, name in enumerate(("sum", "max")):
        graph.annotate(name, dt.Layout([None], LINE, "x", name)).annotate(f"out{i}", dt.Layout([None], LINE))
    program, rows = dt.partition(graph), dt.shard(x.ravel(), dt.Layout(["x"], LINE), engine)
    parts = [dt.ShardedArray(dt.TensorType((2,), x.dtype), at, rows.home, rows.data) for at in program.input_layouts]
    np.testing.assert_array_equal(np.float32(program.run(*parts)), [[258, np.nan], [256, np.nan]])


@every_engine
def test_control_flow_and_64_bit_types(engine):
    def function(x, big):
        x = dt.fori_loop(0, 3, lambda i, x: np.roll(x, 1) + x.sum() * 1e-12, x)
        return dt.cond(x[0] > 0, lambda: np.cumsum(x), lambda: x), big + 1, np.fft.fft(x)

    args = np.linspace(1, 2, 16), np.int64(2**60)
    program = planned(function, *args, x=dt.Layout(["x"], LINE))
    total, bigger, spectrum = program.run(*args, engine=engine)
    expected = program.graph.run(*args)
    np.testing.assert_allclose(total, expected[0], rtol=1e-14, strict=True)
    np.testing.assert_allclose(spectrum, expected[2], atol=1e-13, strict=True)
    assert bigger == 2**60 + 1


@every_engine
def test_arrays_stay_on_their_engine(engine):
    program, (x, w1, w2) = mlp_case(MESH)
    own = w1.copy()
    weights = dt.shard(own, program.input_layouts[1], engine), dt.shard(w2, dt.Layout([None, "x"], LINE))
    own[:] = 0
    first = program.run(x, *weights, sharded=True)
    second = program.run(first, *weights, sharded=True)
    assert (second.engine, second.layout) == (engine, program.output_layouts[0])
    second.numpy()[:] = 0
    np.testing.assert_allclose(second, mlp(mlp(x, w1, w2), w1, w2), atol=1e-4)
    moved = first.to(dt.Layout([None, ("model", "data")], MESH))
    np.testing.assert_array_equal(moved.shards[2], first.numpy()[:, 2:4])
    assert moved.to(engine="local").engine == "local"


@every_engine
def test_a_checkpoint_restores_under_any_mesh(engine, tmp_path):
    rng = random.Random(1)
    arrays = {np.dtype(dtype).name: counting((5, 6), dtype) for dtype in DTYPES}
    arrays |= {"scalar": np.float32(3), "empty": np.zeros((0, 2)), "small": np.arange(2)}
    state = {name: dt.shard(x, random_layout(rng, SHUFFLED, x.ndim), engine) for name, x in arrays.items()}
    for step in range(2):
        dt.save_checkpoint(tmp_path, {"state": state, "step": step})
    assert len(list(tmp_path.iterdir())) == 2
    for mesh, target in ((LINE, engine), (dt.Mesh({"a": 3, "b": 2}), "local")):
        layouts = {name: random_layout(rng, mesh, x.ndim) for name, x in arrays.items()}
        restored = dt.load_checkpoint(tmp_path, {"state": layouts, "step": 0}, target)
        assert restored["step"] == 1
        for name, x in restored["state"].items():
            assert (x.layout, x.engine) == (layouts[name], target)
            np.testing.assert_array_equal(x.numpy(), arrays[name], strict=True)


def test_files_that_changed_or_that_share_a_name_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", u=np.arange(3.0))
    opened = dt.open_array(tmp_path / "a.npz")
    np.savez(tmp_path / "a.npz", step=7, u=np.arange(3.0))
    with pytest.raises(dt.DTensorError, match="has changed"):
        np.asarray(opened)
    np.savez(tmp_path / "b.npz", u=np.ones(3))
    with pytest.raises(dt.DTensorError, match="both hold 'u'"):
        dt.open_arrays(tmp_path)


def test_a_checkpoint_is_safetensors_with_each_block_once(tmp_path):
    x = counting((5, 2), "float32")
    dt.save_checkpoint(tmp_path, {"w": dt.shard(x, dt.Layout(["model", None], MESH))})
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    blocks = [load_file(tmp_path / manifest["folder"] / file)["w"] for file in manifest["tensors"]["w"]["files"]]
    np.testing.assert_array_equal(np.concatenate(blocks), x)
    with pytest.raises(dt.DTensorError, match="Did you mean 'w'"):
        dt.load_checkpoint(tmp_path, {"ww": 0})
    last = max(tmp_path.glob("*/*.safetensors"))
    last.write_bytes(last.read_bytes()[:-1])
    with pytest.raises(dt.DTensorError, match="cut short"):
        dt.open_arrays(tmp_path)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"version": 2}))
    with pytest.raises(dt.DTensorError, match="version 2"):
        dt.open_arrays(tmp_path)


@every_engine
def test_devices_read_their_parts_of_files(engine, tmp_path):
    program, (x, w1, w2) = mlp_case(MESH)
    np.save(tmp_path / "x.npy", np.asfortranarray(x.astype(">f8")))
    save_file({"w1": w1, "other": w2}, tmp_path / "weights.safetensors", metadata={"format": "np"})
    np.savez(tmp_path / "plain.npz", first=w1, w2=w2)
    np.savez_compressed(tmp_path / "packed.npz", packed=w2)
    stored = dt.open_arrays(tmp_path)
    for last in ("w2", "packed"):
        result = program.run(dt.open_array(tmp_path / "x.npy"), stored["w1"], stored[last], engine=engine)
        np.testing.assert_allclose(result, mlp(x, w1, w2), atol=1e-5)
    np.save(tmp_path / "x.npy", np.full(x.shape, 0.1))
    with pytest.raises(dt.DTensorError, match="was given float64"):
        program.run(dt.open_array(tmp_path / "x.npy"), w1, w2, engine=engine)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "int4", "bfloat16"])
def test_narrow_types_are_read_as_numpy_saves_them(save, dtype, tmp_path):
    x = np.arange(-3, 3).reshape(2, 3).astype(dtype).T
    save(tmp_path / "x.npz", x)
    stored = dt.open_array(tmp_path / "x.npz")
    result = planned(lambda x: x, x, x=dt.Layout(["data", None], MESH)).run(stored)
    np.testing.assert_array_equal(result, x, strict=True)
    if stored.dtype != x.dtype:
        with pytest.raises(dt.DTensorError, match="raw bytes"):
            np.asarray(stored)


def test_one_stored_array_does_not_fill_two_inputs(tmp_path):
    np.savez(tmp_path / "in.npz", arg0=1.0)
    with pytest.raises(dt.DTensorError, match="no array for the input x"):
        open_inputs(tmp_path / "in.npz", dict.fromkeys(["x", "arg0"], dt.TensorType((), "float64")), ())


def test_replicas_share_one_gathered_array():
    x = np.arange(8.0)
    program = planned(lambda x: x, x, x=dt.Layout(["data"], MESH), out0=dt.Layout([None], MESH))
    first, *others = program.run(x, sharded=True).shards
    assert all(np.shares_memory(first, other) for other in others)


def test_bad_requests_say_what_to_do(tmp_path):
    program, args = mlp_case(MESH)
    big, _ = mlp_case(dt.Mesh({"model": 16}))
    (tmp_path / "file").write_text("text")
    (tmp_path / "junk.npy").write_text("text")
    for action, words in (
        (lambda: program.run(*args, engine="mip"), "Did you mean 'mpi'"),
        (lambda: big.run(*args, engine="xla"), "JAX_NUM_CPU_DEVICES=16"),
        (lambda: program.bytes_sent(*args, engine="xla"), "does not count"),
        (lambda: program.run(dt.shard(args[1], program.input_layouts[0]), *args[1:]), r"x is float32\[7,6\]"),
        (lambda: dt.shard(args[0], dt.Layout(["x"], LINE)), "does not fit"),
        (lambda: dt.open_array(tmp_path / "missing.npy"), "No such file"),
        (lambda: dt.open_array(tmp_path / "junk.npy"), "damaged"),
        (lambda: dt.save_checkpoint(tmp_path / "file", {"x": 1}), "cannot write"),
        (lambda: dt.save_checkpoint(tmp_path, {"a.b": 1, "a": {"b": 2}}), "one name"),
    ):
        with pytest.raises(dt.DTensorError, match=words):
            action()
