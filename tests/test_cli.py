"""The command line, mostly run in this process."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

import dtensor as dt
from dtensor.cli.commands import commands

MLP = """
func.func public @main(%arg0: tensor<8x16xf32>, %arg1: tensor<16x32xf32>, %arg2: tensor<32x16xf32>) -> tensor<8x16xf32> {
  %0 = stablehlo.dot_general %arg0, %arg1, contracting_dims = [1] x [0] : (tensor<8x16xf32>, tensor<16x32xf32>) -> tensor<8x32xf32>
  %1 = stablehlo.tanh %0 : tensor<8x32xf32>
  %2 = stablehlo.dot_general %1, %arg2, contracting_dims = [1] x [0] : (tensor<8x32xf32>, tensor<32x16xf32>) -> tensor<8x16xf32>
  return %2 : tensor<8x16xf32>
}
"""  # noqa: E501
NEGATE = """
func.func public @main(%arg0: tensor<?xbf16>) -> tensor<?xbf16> {
  %0 = stablehlo.negate %arg0 : tensor<?xbf16>
  return %0 : tensor<?xbf16>
}
"""
SHARDED = ["--mesh", "data=2, model=4", "--layout", "arg0=data,_", "--layout", "arg1 = _, model"]


@pytest.fixture
def dtensor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mlp.mlir").write_text(MLP)
    (tmp_path / "negate.mlir").write_text(NEGATE)

    def run(*words, status=0, stdin=None):
        result = CliRunner().invoke(commands, words, input=stdin, catch_exceptions=False)
        gc.unfreeze()
        assert result.exit_code == status, result.output
        return result.output

    return run


def as_json(output):
    return json.loads(output.splitlines()[-1])


def test_plan_as_text_and_json(dtensor):
    assert "sends 384 B in 1 collective" in dtensor("plan", "mlp.mlir", *SHARDED)
    plan = as_json(dtensor("plan", "-", *SHARDED, "--json", "--strict", stdin=MLP))
    assert (plan["ops"], plan["wire_bytes"], plan["flops"], plan["fallbacks"]) == (3, 384, 2048, [])
    assert plan["layouts"]["arg2"] == "[model,_]" and set(plan["seconds"]) == {"read", "partition"}
    assert [(c["kind"], c["axes"], c["source"]) for c in plan["collectives"]] == [
        ("all_reduce", ["model"], "<stdin>:5")
    ]
    assert plan["peak_bytes"] > 0 and plan["step_seconds"] > 0
    assert "[data,model]" in dtensor("plan", "mlp.mlir", *SHARDED, "--show", "mlp.mlir:4")


def test_a_files_own_layouts_move_to_another_mesh(dtensor):
    dtensor("convert", "mlp.mlir", *SHARDED, "-o", "mlp.json")
    assert as_json(dtensor("plan", "mlp.json", "--json", "--mesh", "data=4,model=2"))["wire_bytes"] == 128
    assert as_json(dtensor("plan", "mlp.json", "--json", "--layout", "arg1=_,_"))["wire_bytes"] == 0
    assert "--free" in dtensor("plan", "mlp.json", "--mesh", "x=2", status=2)


def test_limits_fail_with_status_1(dtensor):
    dtensor("plan", "mlp.mlir", *SHARDED, "--max-wire-bytes", "384", "--max-peak-bytes", "1 MiB")
    assert "over the limit of 383" in dtensor("plan", "mlp.mlir", *SHARDED, "--max-wire-bytes", "383", status=1)
    assert "at its peak" in dtensor("plan", "mlp.mlir", *SHARDED, "--max-peak-bytes", "1kB", status=1)


def test_why_show_diff_and_report(dtensor, tmp_path):
    assert "comes from the annotation arg1" in dtensor("why", "mlp.mlir", "arg2", *SHARDED)
    assert "| 0,4 |" in " ".join(dtensor("show", "mlp.mlir", "arg2", *SHARDED).split())
    (tmp_path / "a.json").write_text(dtensor("plan", "mlp.mlir", *SHARDED, "--json"))
    dtensor("plan", "mlp.mlir", *SHARDED[:4], "--save", "b.json")
    assert "-384 B" in dtensor("diff", "a.json", "b.json")
    dtensor("report", "b.json", "-o", "plan.html")
    assert "sends 0 B" in (tmp_path / "plan.html").read_text()
    assert dtensor("convert", "b.json", "--to", "dot").startswith("digraph")


@pytest.mark.parametrize(("target", "word"), [("text", "all_reduce("), ("python", "def "), ("stablehlo", "sdy.")])
def test_emit(dtensor, tmp_path, target, word):
    dtensor("emit", "mlp.mlir", *SHARDED, "--to", target, "-o", "out.txt")
    assert word in (tmp_path / "out.txt").read_text() == dtensor("emit", "mlp.mlir", *SHARDED, "--to", target)
    assert sorted(os.listdir()) == ["mlp.mlir", "negate.mlir", "out.txt"]


def test_search_saves_layouts_that_plan_replays(dtensor):
    dtensor("convert", "mlp.mlir", *SHARDED, "-o", "mlp.json")
    output = dtensor("search", "mlp.json", "--free", "--devices", "4", "--memory", "3kB", "--json", "-o", "found.toml")
    found = as_json(output)
    assert "placing" in output and found["peak_bytes"] <= 3000 and np.prod(list(found["mesh"].values())) == 4
    replay = as_json(dtensor("plan", "mlp.json", "--free", "--layouts", "found.toml", "--json"))
    assert found["layouts"].items() <= replay["layouts"].items() and replay["wire_bytes"] <= found["wire_bytes"]
    assert "an estimate for a100" in dtensor("search", "mlp.mlir", "--mesh", "x=2", "--hardware", "a100")


@pytest.mark.parametrize("engine", ["local", "xla"])
def test_run_matches_numpy(dtensor, engine):
    x, w1, w2 = (np.random.default_rng(0).random(shape, np.float32) / 4 for shape in [(8, 16), (16, 32), (32, 16)])
    np.savez_compressed("in.npz", arg0=np.asfortranarray(x), arg1=w1, arg2=w2)
    words = ["--inputs", "in.npz", "--outputs", "out", "--engine", engine, "--check"]
    assert "on 8 devices match" in dtensor("run", "mlp.mlir", *SHARDED, *words)
    np.testing.assert_allclose(np.load("out")["out0"], np.tanh(x @ w1) @ w2, rtol=1e-5)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_bfloat16_survives_npz(dtensor, dtype):
    x = np.array([1.5, -3, 2.0**100], ml_dtypes.bfloat16)
    np.savez("in.npz", arg0=x.astype(dtype))
    words = ["--shape", "arg0=3", "--mesh", "x=2", "--layout", "arg0=x", "--inputs", "in.npz", "--outputs", "out.npz"]
    dtensor("run", "negate.mlir", *words)
    assert np.load("out.npz")["out0"].tolist() == (-x).tolist()


def test_a_failed_check_has_status_1(dtensor, tmp_path):
    (tmp_path / "nan.mlir").write_text(MLP.replace("tanh %0", "negate %0").replace("%2 = ", "%9 = ").replace(
        "  return", "  %2 = stablehlo.log %9 : tensor<8x16xf32>\n  return"
    ))  # fmt: skip
    assert "all NaN" in dtensor("run", "nan.mlir", *SHARDED, "--check", status=1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plan missing.mlir", "missing.mlir: the file cannot be read"),
        ("plan cut.mlir", "cut.mlir:"),
        ("plan cut.json", "cut.json: this is not valid JSON"),
        ("plan mlp.mlir --layout arg0=x,_", "--mesh data=2,model=4"),
        ("plan mlp.mlir --mesh x=2 --layout arg0=y,_", "no axis 'y'"),
        ("plan mlp.mlir --mesh x=2 --layout arg0=x,x", "'x' twice"),
        ("plan mlp.mlir --mesh x=2 --layout arg0=x", "of rank 2"),
        ("plan mlp.mlir --mesh x=2 --layout args0=x,_", "Did you mean 'arg0'"),
        ("plan mlp.mlir --mesh x=2 --layout x,_", "no name before an ="),
        ("plan mlp.mlir --mesh x=two", "--mesh: 'x=two'"),
        ("plan mlp.mlir --layouts mlp.mlir", "not valid TOML"),
        ("plan mlp.mlir --memory lots", "'lots' is not a size"),
        ("plan mlp.mlir --memory 1", "over the limit of 1"),
        ("plan mlp.mlir --hardware h200x", "no hardware preset"),
        ("plan mlp.mlir --fft slow", "no algorithm 'slow'"),
        ("plan mlp.mlir --variant strict=no", "there is no op 'strict'"),
        ("plan negate.mlir", "--shape"),
        ("plan negate.mlir --shape arg0=-3", "is not a shape"),
        ("why mlp.mlir nothing", "no value is named 'nothing'"),
        ("emit mlp.mlir -o ./mlp.mlir", "would overwrite the input"),
        ("emit mlp.mlir -o nowhere/out.txt", "cannot be written"),
        ("emit mlp.mlir -o .", "cannot be written"),
        ("emit mlp.mlir --device 5", "no device 5"),
        ("run mlp.mlir --inputs objects.npz", "its arrays of numbers are []"),
        ("run mlp.mlir --inputs short.npz", "no array for the input arg1"),
        ("run mlp.mlir --inputs mlp.mlir", "is not a file of arrays"),
        ("run mlp.mlir --inputs short.npz --outputs short.npz", "would overwrite the input"),
        ("run negate.mlir --shape arg0=100000000000000", "at least 400 TB"),
        ("search mlp.mlir", "Give a mesh or a number of devices"),
        ("diff empty.json empty.json", "dtensor plan FILE --json"),
    ],
)
def test_bad_input_has_status_2(dtensor, tmp_path, words, message):
    for name, text in {"cut.mlir": MLP[:300], "cut.json": '{"format": "dtensor.gr', "empty.json": "{}"}.items():
        (tmp_path / name).write_text(text)
    np.savez("objects.npz", arg0=np.array([{}]))
    np.savez("short.npz", arg0=np.zeros((8, 16), np.float32))
    assert message in dtensor(*words.split(), status=2)
    assert (tmp_path / "mlp.mlir").read_text() == MLP


def test_help_and_the_api_import_nothing_heavy():
    script = """
import sys
from dtensor.cli import main
sys.argv = ["dtensor", "--help"]
try:
    main()
except SystemExit as exit:
    assert exit.code == 0 and "numpy" not in sys.modules
import dtensor.api
assert not {"pydantic", "jinja2", "networkx"} & set(sys.modules)
assert dtensor.Hardware.__name__ == "Hardware"
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "search" in done.stdout, done.stderr


def test_an_input_file_may_replace_a_bound_variable(dtensor):
    weight = dt.Variable.of(np.ones(2), name="weight")
    dt.trace(lambda x: x * weight.read(), np.ones(2)).save("scale.json")
    np.savez("in.npz", x=np.full(2, 3.0), weight=np.full(2, 10.0))
    dtensor("run", "scale.json", "--inputs", "in.npz", "--outputs", "out.npz")
    assert np.load("out.npz")["out0"].tolist() == [30, 30]


def test_a_damaged_input_file_is_refused(dtensor):
    x = np.array([1.5, -3, 8], np.float32)
    np.savez("in.npz", x, note="not a number")
    dt.trace(lambda x: -x, x).save("negate.json")
    assert "-1.5 3.0 -8.0" in dtensor("run", "negate.json", "--inputs", "in.npz")
    Path("in.npz").write_bytes(Path("in.npz").read_bytes().replace(x.tobytes(), (x * 2).tobytes()))
    assert "damaged" in dtensor("run", "negate.json", "--inputs", "in.npz", status=2)


def test_search_does_not_write_two_outputs_to_one_file(dtensor):
    assert "different files" in dtensor("search", "mlp.mlir", "--mesh", "x=2", "-o", "f", "--save", "./f", status=2)


def test_run_asks_jax_for_the_meshs_devices(dtensor):
    plain = {name: value for name, value in os.environ.items() if name not in ("JAX_NUM_CPU_DEVICES", "XLA_FLAGS")}
    command = [sys.executable, "-m", "dtensor", "run", "mlp.mlir", *SHARDED, "--engine", "xla", "--check"]
    done = subprocess.run(command, capture_output=True, text=True, env=plain)
    assert "on 8 devices match" in done.stdout, done.stderr
