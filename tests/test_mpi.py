"""Scripts under mpiexec, and jobs that end badly."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import dtensor as dt
from dtensor.cli.running import read_inputs
from dtensor.ir.trees import Tree
from expanders.core.expander import Expander
from expanders.core.registry import EXPANDERS
from tests.engine_support import finish, is_running, mlp, mlp_case, mpiexec, start, wait_until

PAIR = dt.Mesh({"x": 2})
ROWS = dt.Layout(["x"], PAIR)


@pytest.fixture(autouse=True)
def _ranks():
    yield
    dt.stop_ranks()


def test_an_emitted_program_runs_under_mpiexec(tmp_path):
    mesh = dt.Mesh({"model": 2}, devices=[5, 3])
    program, args = mlp_case(mesh)
    script = tmp_path / "step.py"
    script.write_text(program.emit("python"))
    np.savez(tmp_path / "in.npz", x=args[0], arg1=args[1], w2=args[2])
    assert mpiexec(2, script, "--inputs", "in.npz", "--outputs", "out.npz") == (0, "")
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["out0"], mlp(*args), atol=1e-5)

    status, output = mpiexec(2, script, "--inputs", "in.npz", "--outputs", "in.npz")
    assert status == 2 and "would overwrite" in output

    status, output = mpiexec(1, script)
    assert status == 2
    assert "Start it with mpiexec -n 2" in output

    for device in mesh.devices:
        (tmp_path / f"device{device}.py").write_text(program.emit("python", device))
    script.write_text(
        "import runpy, mpi4py.MPI as m\nrunpy.run_path(f'device{3 + 2 * m.COMM_WORLD.rank}.py', {}, '__main__')"
    )
    assert mpiexec(2, script, "--outputs", "saved") == (0, "")
    expected = mlp(*program.graph.sample_inputs())
    np.testing.assert_allclose(dt.open_array(tmp_path / "saved"), expected, rtol=1e-5)
    assert not list(tmp_path.glob(".*"))


def test_a_script_and_the_command_read_a_file_alike(tmp_path):
    x, y, w = np.arange(4).astype("float8_e4m3fn"), np.arange(4, 8).astype("float8_e5m2"), np.full(4, 10, np.float32)
    graph = dt.trace(lambda w, x, y: w * x.astype("f4") + y.astype("f4"), w, x, y).annotate("x", ROWS)
    graph.bound["w"], graph.in_tree = np.zeros_like(w), Tree.flat(2)
    (tmp_path / "step.py").write_text(dt.partition(graph).emit("python"))
    np.savez(tmp_path / "in.npz", arg0=x, arg1=y, w=w)
    assert mpiexec(2, tmp_path / "step.py", "--inputs", "in.npz", "--outputs", "out.npz") == (0, "")
    arguments = read_inputs(tmp_path / "in.npz", graph)
    assert np.load(tmp_path / "out.npz")["out0"].tolist() == graph.run(*arguments).tolist() == [4, 15, 26, 37]


UNDER_MPIEXEC = """
import random, tracemalloc
import numpy as np
import dtensor as dt
from mpi4py import MPI
from dtensor.backends.mpi import fabric
from tests.engine_support import counting, mlp, mlp_case
from tests.support import random_layout

mesh, rng = dt.Mesh({"data": 2, "model": 2}), random.Random(0)
program, args = mlp_case(mesh)
for fabric.CHUNK_BYTES in (24, fabric.CHUNK_BYTES):
    np.testing.assert_allclose(program.run(*args, engine="mpi"), mlp(*args), atol=1e-5)
    for dtype in ["float32", "bfloat16"] * 12:
        x = counting((9, 8), dtype)
        source, target = random_layout(rng, mesh, 2, partial=True), random_layout(rng, mesh, 2)
        np.testing.assert_array_equal(dt.shard(x, source, "mpi").to(target), x)
program.check(*args, engine="mpi")

big = dt.open_array("big.npy")
dt.save_checkpoint("saved", {"x": dt.shard(0, dt.Layout([], mesh), "mpi")})
tracemalloc.start()
rows = dt.shard(big, dt.Layout([("data", "model"), None], mesh), "mpi")
dt.save_checkpoint("saved", {"x": rows, "step": 7})
del rows
columns = dt.load_checkpoint("saved", {"x": dt.Layout([None, ("model", "data")], mesh)}, "mpi")["x"]
assert tracemalloc.get_traced_memory()[1] < 0.6 * big.type.nbytes
np.testing.assert_array_equal(columns, big)

print("ready", flush=True)
MPI.COMM_WORLD.Barrier()
if MPI.COMM_WORLD.rank == 2:
    raise ValueError("the first real error")
program.run(*args, engine="mpi")
"""


def test_a_script_under_mpiexec_uses_its_ranks_and_ends_when_one_raises(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(UNDER_MPIEXEC)
    np.save(tmp_path / "big.npy", np.arange(2.0**20).reshape(1024, 1024))
    status, output = mpiexec(4, script)
    assert output.count("ready") == 4, output
    assert status
    assert "rank 2 failed" in output
    assert "ValueError: the first real error" in output


@pytest.fixture
def with_kernel(monkeypatch):
    """Makes the program `kernel(whole) @ rows`, in which each rank runs the kernel just before an all-reduce."""

    def build(kernel):
        monkeypatch.setitem(EXPANDERS, "mishap", Expander("mishap", lambda x: x, kernel))
        builder = dt.Builder()
        whole, rows = (builder.input(name, dt.TensorType((2,), "int64")) for name in ("whole", "rows"))
        pairs = {"batch": ((), ()), "contract": ((0,), (0,)), "dtype": rows.dtype}
        graph = builder.finish(builder.op("dot_general", builder.op("mishap", whole), rows, **pairs))
        return dt.partition(graph.annotate("rows", ROWS))

    return build


@pytest.mark.parametrize("mishap", ["raise", "kill", "interrupt"])
def test_a_mishap_in_a_collective_ends_the_job(mishap, with_kernel, tmp_path):
    def kernel(x):
        from mpi4py import MPI

        (tmp_path / str(os.getpid())).touch()
        if x[0] and MPI.COMM_WORLD.rank == 1:
            if mishap == "raise":
                raise ValueError("the first real error")
            os.kill(os.getpid(), signal.SIGKILL) if mishap == "kill" else time.sleep(600)
        return x

    program, rows = with_kernel(kernel), dt.shard(np.array([3, 4]), ROWS, "mpi")
    assert program.run(np.array([0, 10]), rows) == 40
    pids = [int(path.name) for path in tmp_path.iterdir()]
    mapped = [
        line for pid in pids for maps in Path(f"/proc/{pid}").glob("maps") for line in maps.read_text().split("\n")
    ]
    assert not [line for line in mapped if "/dev/shm/" in line and "(deleted)" not in line]
    if mishap == "interrupt":
        threading.Timer(0.5, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
    words = {"raise": "rank 1 raised ValueError: the first real error", "kill": "rank 1 died", "interrupt": None}
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt if mishap == "interrupt" else dt.DTensorError, match=words[mishap]):
        program.run(np.array([1, 10]), rows)
    wait_until(lambda: not any(map(is_running, pids)))
    assert len(pids) == 2
    assert time.monotonic() - began < 20
    with pytest.raises(dt.DTensorError, match="ranks that held this array are gone"):
        rows.numpy()


def test_a_failed_save_leaves_the_last_checkpoint_whole(with_kernel, tmp_path):
    def kernel(x):
        """Rank 1 will fail to write, and the next time will die with half a file written."""
        from mpi4py import MPI

        from dtensor.storage import safetensors

        def fail(path, arrays):
            safetensors.write = lambda path, _: (path.write_bytes(b"half"), os.kill(os.getpid(), signal.SIGKILL))
            raise OSError(28, "No space left on device")

        if MPI.COMM_WORLD.rank == 1:
            safetensors.write = fail
        return x

    old, new = (dt.shard(np.full(2, n), ROWS, "mpi") for n in (1, 2))
    dt.save_checkpoint(tmp_path, {"x": old})
    files = set(tmp_path.rglob("*"))
    with_kernel(kernel).run(np.zeros(2, int), old)
    with pytest.raises(dt.DTensorError, match="No space left"):
        dt.save_checkpoint(tmp_path, {"x": new})
    assert new.numpy().tolist() == [2, 2]
    with pytest.raises(dt.DTensorError, match="rank 1 died"):
        dt.save_checkpoint(tmp_path, {"x": new})
    assert set(tmp_path.rglob("*")) == files
    assert dt.load_checkpoint(tmp_path, {"x": ROWS}, "mpi")["x"].numpy().tolist() == [1, 1]


KILLED = """
import os, signal
import numpy as np
import dtensor as dt
from tests.engine_support import note_pid

x = dt.shard(np.zeros(2), dt.Layout(["x"], dt.Mesh({"x": 2})), "mpi")
x.home.visit([x], note_pid)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_ranks_end_when_their_script_is_killed(tmp_path):
    assert finish(start([sys.executable, "-c", KILLED], 2, tmp_path)) == (-signal.SIGKILL, "")
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert len(pids) == 2
    wait_until(lambda: not any(map(is_running, pids)))
