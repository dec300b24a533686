"""Distributed transforms against np.fft, under each algorithm in turn, and the bytes that they send."""

import pathlib
import random
import runpy
import sys

import numpy as np
import pytest

import dtensor as dt
from dtensor.backends.rule_check import run_template
from expanders.core.template import LocalEmitter
from expanders.fft import kernel, steps
from tests.op_table.fft import fft_case
from tests.support import random_layout, random_mesh

MESH = dt.Mesh({"x": 8})
LINE = dt.Layout(["x"], MESH)


def partitioned(function, arrays, layout, result_layout=None, **options):
    graph = dt.trace(function, *arrays)
    graph.annotate(graph.inputs[0].name, layout)
    return dt.partition(graph.annotate("out0", result_layout) if result_layout else graph, **options)


def kinds(program):
    return [collective.kind for collective in program.collectives]


def noise(shape, dtype="complex64"):
    real, imaginary = np.random.default_rng(0).normal(size=(2, *np.atleast_1d(shape)))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def assert_rounding_error(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert np.abs(got - want).max() <= 16 * np.finfo(want.dtype).eps * np.abs(want).max()


LENGTHS = {
    "six_step": lambda chance, p: chance.randint(2, 20) * chance.randint(2, 20),
    "banded": lambda chance, p: p * p * chance.choice([512, 600, 1050]),
    "ring": lambda chance, p: p * chance.randint(1, 30),
    "bluestein": lambda chance, p: chance.choice([1, 2, 3, 7, 97, 100, 509]),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("mode", kernel.MODES)
@pytest.mark.parametrize("variant", LENGTHS)
def test_each_algorithm_along_a_sharded_dimension(variant, mode, seed):
    chance = random.Random(f"{variant}{mode}{seed}")
    mesh = random_mesh(chance)
    if variant == "banded" and (mode == "irfft" or mesh.size == 2):
        variant = "six_step"
    shape = [chance.randint(1, 2) for _ in range(chance.randint(1, 3))]
    dim = chance.randrange(len(shape))
    shape[dim] = LENGTHS[variant](chance, mesh.size)
    norm, dtype = chance.choice(kernel.NORMS), chance.choice(["complex64", "complex128"])
    case = fft_case(mode, shape, (dim,), norm, dtype, np.random.default_rng(seed))
    axes = chance.sample(mesh.axis_names, len(mesh.axis_names))
    layout = dt.Layout([axes if d == dim else None for d in range(len(shape))], mesh)
    program = partitioned(case.reference, case.arrays, layout, layout, fft=variant)
    assert variant in {strategy.variant for strategy in program.plan.strategies.values()}
    assert_rounding_error(program.run(*case.arrays), case.reference(*case.arrays))


@pytest.mark.parametrize("seed", range(24))
def test_any_dimensions_between_any_layouts(seed):
    chance = random.Random(seed)
    mesh, shape = random_mesh(chance), [chance.choice([1, 3, 6, 8, 13]) for _ in range(chance.randint(2, 3))]
    dims = tuple(chance.sample(range(len(shape)), chance.randint(1, len(shape))))
    case = fft_case(kernel.MODES[seed % 4], shape, dims, chance.choice(kernel.NORMS), rng=np.random.default_rng(seed))
    layouts = (random_layout(chance, mesh, len(shape)) for _ in "ab")
    program = partitioned(case.reference, case.arrays, *layouts, **{"fft": "pencil"} if seed % 3 else {})
    assert_rounding_error(program.run(*case.arrays), case.reference(*case.arrays))


@pytest.mark.parametrize("n", [300, 1500])
def test_cropped_padded_and_shifted(n):
    def spectrum(x):
        return np.fft.fftshift(np.fft.fft(x, n))

    x = noise(1000)
    assert_rounding_error(partitioned(spectrum, [x], LINE, LINE).run(x), spectrum(x))


def test_a_sharded_batch_sends_nothing():
    assert not partitioned(np.fft.rfft, [noise((16, 64), "f4")], dt.Layout(["x", None], MESH)).collectives


def test_a_slab_stays_rotated_if_nobody_minds():
    x = noise((16, 16, 16))
    program = partitioned(lambda x: abs(np.fft.fftn(x)), [x], dt.Layout(["x", None, None], MESH))
    assert (kinds(program), program.cost.wire_bytes) == (["all_to_all"], 7 / 8 * x.nbytes / 8)


def test_pencils_take_one_exchange_for_each_mesh_axis():
    x, mesh = noise((16, 16, 16)), dt.Mesh({"x": 4, "y": 2})
    program = partitioned(np.fft.fftn, [x], dt.Layout(["x", "y", None], mesh), dt.Layout([None, "x", "y"], mesh))
    assert program.cost.wire_bytes == (1 / 2 + 3 / 4) * x.nbytes / 8


def test_a_real_round_trip_on_slabs_takes_two_exchanges():
    x, slabs = noise((16, 16, 16), "f4"), dt.Layout(["x", None, None], MESH)
    program = partitioned(lambda x: np.fft.irfftn(np.fft.rfftn(x) ** 2), [x], slabs, slabs)
    assert program.cost.wire_bytes == 2 * 7 / 8 * (16 * 16 * 9 * 8) / 8


def test_six_step_takes_three_exchanges():
    x = noise(1024)
    program = partitioned(np.fft.fft, [x], LINE, LINE)
    assert (kinds(program), program.cost.wire_bytes) == (["all_to_all"] * 3, 3 * 7 / 8 * x.nbytes / 8)


def test_the_ring_takes_a_halo_an_exchange_and_a_turn():
    program = partitioned(np.fft.fft, [noise(8 * 61)], LINE, LINE, fft="ring")
    assert kinds(program)[-8:] == ["all_to_all"] + ["collective_permute"] * 7
    assert set(kinds(program)[:-8]) == {"collective_permute"}


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_a_long_transform_takes_one_exchange_and_loses_no_precision(dtype):
    """Impulses at the ends of a block are what a leaky filter would show most."""
    x = noise(2**16, dtype)
    program = partitioned(np.fft.fft, [x], LINE, LINE)
    assert kinds(program) == ["all_to_all"]
    assert program.cost.wire_bytes < 1.25 * x.nbytes / 8
    for signal in (x, *(np.eye(1, x.size, at, dtype)[0] for at in (0, 2**13 - 1, 2**13, 2**16 - 1))):
        assert_rounding_error(program.run(signal), np.fft.fft(signal))


@pytest.mark.parametrize("length", [1_000_003, 2 * 500_009, 3**13])
def test_awkward_lengths_stay_near_shard_memory(length):
    x, layout = dt.TensorType((length,), "complex64"), dt.Layout(["x"], dt.Mesh({"x": 64}))
    program = partitioned(np.fft.fft, [x], layout, layout)
    assert "all_gather" not in kinds(program)
    assert program.cost.peak_bytes < 12 * x.nbytes / 64


def derivative(x):
    return np.fft.irfft(np.fft.rfft(x) * 1j * np.arange(x.size // 2 + 1, dtype="f4"))


def shrink(x):
    spectrum = np.fft.fft(x, norm="ortho")
    return np.fft.ifft(spectrum / (1 + abs(spectrum)))


def convolve(x, y):
    return np.fft.ifft(np.fft.fft(x) * np.fft.fft(y).conj())


def weigh(x, weights):
    return np.fft.ifft(np.fft.fft(x) * weights)


@pytest.mark.parametrize(
    ("function", "dtypes", "exchanges"),
    [(derivative, ["f4"], 4), (shrink, ["c8"], 4), (convolve, ["c8", "c8"], 6), (weigh, ["c8", "f4"], 5)],
)
def test_forward_pointwise_inverse_skips_the_exchanges_that_cancel(function, dtypes, exchanges):
    arrays = [noise(1024, dtype)[:: (-1) ** i] for i, dtype in enumerate(dtypes)]
    program = dt.partition(dt.trace(function, *arrays).annotate("*", LINE))
    assert kinds(program) == ["all_to_all"] * exchanges
    assert_rounding_error(program.run(*arrays), function(*arrays))


def test_a_spectrum_that_is_used_elsewhere_is_made_once():
    x = noise(1024)
    program = dt.partition(dt.trace(lambda x: (np.fft.fft(x), weigh(x, 2)), x).annotate("*", LINE))
    assert kinds(program) == ["all_to_all"] * 5


def test_a_spectrum_from_outside_a_loop_is_not_made_again_inside():
    def smooth(x, kernel):
        spectrum = np.fft.fft(kernel)
        return dt.fori_loop(0, 10, lambda _, x: weigh(x, spectrum), x)

    x = noise(1024)
    program = dt.partition(dt.trace(smooth, x, x).annotate("*", LINE))
    assert program.cost.wire_bytes <= (3 + 10 * 5) * 7 / 8 * x.nbytes / 8


def test_an_unknown_algorithm_is_refused():
    with pytest.raises(dt.DTensorError, match="six_step, banded, ring"):
        partitioned(np.fft.fft, [noise(64)], LINE, fft="rng")


def test_an_empty_batch():
    x, layout = noise((0, 64)), dt.Layout([None, "x"], MESH)
    assert partitioned(np.fft.fft, [x], layout, layout).run(x).shape == (0, 64)


def test_the_solver_example_takes_one_exchange_for_each_transform(capsys):
    runpy.run_path(str(pathlib.Path(__file__).parents[1] / "examples" / "spectral_solver.py"), run_name="__main__")
    assert "202 collectives (all_to_all) for 202 transforms" in capsys.readouterr().out


def test_twiddles_keep_full_precision_at_2_to_the_26():
    mesh, shape = dt.Mesh({"x": 2}), (1, 2**13, 16, 1)
    emit = LocalEmitter([dt.TensorType(shape, "complex64")])
    powers = emit.binary("add", steps.indices(emit, 4096, mesh.axes), 2**26 - 5000)
    made = [
        steps.roots(emit, powers, 2**26, -1, np.dtype("c8")),
        steps.twiddle(emit, *emit.operands, mesh.axes, 2**26, -1),
    ]
    (roots, table), _ = run_template(emit.finish(made), [[np.ones(shape, "c8")] * 2], mesh)
    exact = np.exp(-2j * np.pi / 2**26 * (np.arange(8192) - 5000))
    assert np.abs(np.concatenate(roots) - exact).max() < 2**-24
    exact = np.exp(-2j * np.pi / 2**26 * np.outer(np.arange(2**13), np.arange(32)))
    assert np.abs(np.concatenate(table, 2)[0, :, :, 0] - exact).max() < 2**-22


def test_the_kernel_works_without_scipy(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.fft", None)
    monkeypatch.setattr(kernel, "_library", kernel._library.__wrapped__)
    x = noise((4, 6), "f4")
    assert_rounding_error(kernel.fft(x, "rfft", (1, 0), (6, 4), "ortho"), np.fft.rfftn(x, axes=(1, 0), norm="ortho"))


def test_a_power_spectrum_that_is_wanted_whole_gathers_only_the_signal():
    mesh, signal = dt.Mesh({"x": 2}), np.random.default_rng(0).normal(size=512).astype(np.float32)
    graph = dt.trace(lambda signal: abs(np.fft.rfft(signal)) ** 2, signal)
    program = dt.partition(graph.annotate("signal", dt.Layout(["x"], mesh)).annotate("out0", dt.Layout([None], mesh)))
    program.check(signal)
    assert program.cost.wire_bytes == signal.nbytes // 2


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize(("mode", "norm"), [("fft", "backward"), ("ifft", "ortho")])
def test_a_large_transform_across_rows_matches_numpy(mode, norm, reuse):
    x = np.random.default_rng(0).standard_normal((2, 300, 2, 2048, 2), np.float32).view(np.complex64)[..., 0]
    given = x.copy()
    result = kernel.fft(given, mode, (1,), (300,), norm, reuse)
    np.testing.assert_allclose(result, getattr(np.fft, mode)(x, axis=1, norm=norm), atol=1e-4)
    assert result is given if reuse else (given == x).all()
