import copy

import numpy as np
import pytest

import dtensor as dt
from dtensor.ir.ops import Cluster
from expanders.resources import INFERRED_INDICES, INFERRED_LAYOUTS

MESH = dt.Mesh({"x": 2, "y": 4})
A = np.arange(64, dtype=np.float32).reshape(8, 8)
equal = np.testing.assert_array_equal


def layout(*spec):
    return dt.Layout(spec, MESH)


ROWS, COLUMNS, BLOCKS, WHOLE = layout("x", None), layout(None, "y"), layout("x", "y"), layout(None, None)


def fresh():
    return dt.Variable(A.shape, A.dtype)


def compiled(function, *args, **layouts):
    graph = dt.trace(function, *args, mesh=MESH)
    for name, own in layouts.items():
        graph.annotate(name, own)
    graph.verify()
    program = dt.partition(graph)
    program.check(*args)
    return program


def kinds(program):
    return [op.kind for op in program.ops]


@pytest.mark.parametrize(
    ("own", "wanted", "step", "sent"), [(ROWS, BLOCKS, "all_scatter", 0), (BLOCKS, WHOLE, "all_gather", 224)]
)
def test_a_read_has_the_variables_layout_and_moves_from_there(own, wanted, step, sent):
    v = dt.Variable.of(A, own)
    program = compiled(lambda v: dt.relayout(v.read(), wanted), v)
    (read,) = [op for op in program.ops if op.kind == "read_variable"]
    assert read.results[0].shape == own.local_shape(A.shape)
    assert step in kinds(program)
    assert program.cost.wire_bytes == sent
    equal(program.run(v), A)
    assert v.layout is own is v.contents.layout


@pytest.mark.parametrize(("own", "given"), [(ROWS, COLUMNS), (WHOLE, BLOCKS), (BLOCKS, WHOLE)])
@pytest.mark.parametrize("is_argument", [True, False])
def test_an_assignment_moves_the_value_to_the_variable(own, given, is_argument):
    def step(v, x):
        v = v if is_argument else dt.Variable(A.shape, A.dtype, own)
        v.assign(x)
        v.assign_add(x)
        v.assign_sub(x * 0.5)
        return v.read()

    v = dt.Variable(A.shape, A.dtype, own)
    program = compiled(step, v, A, x=given)
    equal(program.run(v, A), 1.5 * A)
    writes = [op for op in program.ops if op.kind.startswith("assign")]
    assert [op.operands[1].shape for op in writes] == [own.local_shape(A.shape)] * 3
    assert v.layout is own
    assert v.is_initialized() == is_argument
    assert INFERRED_INDICES not in program.clusters[0].attributes


def test_a_partial_value_is_reduced_before_it_is_stored():
    v = fresh()
    program = compiled(lambda v, a, b: v.assign(a @ b), v, A, A, a=BLOCKS, b=layout("y", None))
    program.run(v, A, A)
    assert v.layout is ROWS
    assert [c.kind for c in program.collectives] == ["all_reduce"]
    equal(dt.pack(v.contents.shards, ROWS), A @ A)


def test_every_fresh_variable_takes_the_layout_of_its_first_value():
    def init(x, c, b, y, a, unused):
        a.assign(x.T)
        b.assign(y * 2)
        c.assign(x + 1)
        c.assign(y)
        return unused.is_initialized(), dt.relayout(c.read(), BLOCKS)

    args = [A, fresh(), fresh(), A, fresh(), fresh()]
    program = compiled(init, *args, x=ROWS, y=COLUMNS)
    expected = [ROWS, COLUMNS, layout(None, "x")]
    record = program.clusters[0].attributes
    assert record[INFERRED_INDICES] == [1, 2, 4]
    assert [dt.Layout.from_string(text) for text in record[INFERRED_LAYOUTS]] == expected
    assert args[1].layout is None, "check leaves variables alone"
    assert not program.run(*args)[0]
    assert [args[i].layout for i in (1, 2, 4, 5)] == [*expected, None]
    equal(args[4].numpy(), A.T)
    assert compiled(lambda b: b.assign(b.read() + 1), args[2]).cost.wire_bytes == 0


def test_a_variable_that_starts_from_another_follows_it():
    def init(a, b, c, x):
        a.assign(x)
        b.assign(a.read())
        c.assign(np.zeros_like(b.read()))
        return dt.relayout(a.read(), WHOLE)

    variables = [fresh(), fresh(), fresh()]
    compiled(init, *variables, A, x=BLOCKS).run(*variables, A)
    assert [v.layout for v in variables] == [BLOCKS] * 3


@pytest.mark.parametrize("own", [WHOLE, COLUMNS, BLOCKS, ROWS, layout("y", None)])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_an_optimizers_slot_lies_as_its_parameter_does(own, is_lazy):
    def step(w, momentum, x):
        if is_lazy:
            dt.cond(momentum.is_initialized(), lambda: None, lambda: momentum.assign(np.zeros_like(A)))
        momentum.assign(0.9 * momentum.read() + 0.1 * (x.T @ np.tanh(x @ w.read())))
        w.assign_sub(0.1 * momentum.read())

    w, momentum = dt.Variable.of(A / 64, own), fresh() if is_lazy else dt.Variable.of(A)
    compiled(step, w, momentum, A, x=ROWS).run(w, momentum, A)
    assert momentum.layout is own


def test_a_conflicting_record_is_an_error():
    builder = dt.Builder()
    builder.cluster = Cluster(MESH, {INFERRED_INDICES: [0], INFERRED_LAYOUTS: [ROWS.to_string()]})
    handle, x = builder.input("v", dt.ResourceType(A.shape)), builder.input("x", dt.TensorType(A.shape))
    builder.ops("assign_variable", handle, x)
    graph = builder.finish(())
    assert dt.partition(graph.annotate("x", ROWS)).clusters[0].attributes[INFERRED_INDICES] == [0]
    with pytest.raises(dt.DTensorError, match="argument 0 is recorded with"):
        dt.partition(graph.annotate("x", COLUMNS))


@pytest.mark.parametrize("trips", [0, 1, 4])
def test_aliases_through_loops_branches_and_calls_are_one_class(trips):
    @dt.function(noinline=True)
    def bump(v, x):
        v.assign_add(x)
        return v

    def step(a, b, x, n):
        p, q = dt.fori_loop(0, n, lambda i, pair: (pair[1], bump(pair[0], x * (i + 1))), (a, b))
        return dt.cond(n > 2, lambda: p, lambda: q).read()

    a, b = dt.Variable.of(A), dt.Variable.of(-A)
    program = compiled(step, a, b, A, trips, x=BLOCKS)
    result = program.run(a, b, A, trips)
    want_a, want_b = A * (1 + sum(range(1, trips + 1, 2))), A * (sum(range(2, trips + 1, 2)) - 1)
    equal(a.numpy(), want_a)
    equal(b.numpy(), want_b)
    equal(result, want_b if trips == 0 else want_a)
    assert a.layout is b.layout is BLOCKS
    assert program.cost.wire_bytes == 0
    assert program.clusters[0].attributes[INFERRED_INDICES] == [0, 1]


def test_a_loop_condition_may_write():
    def count(calls, v):
        def proceed(i):
            calls.assign_add(1)
            return v.read().sum() < 100

        return dt.while_loop(proceed, lambda i: (v.assign(v.read() * 2), i + 1)[1], 0)

    calls, v = dt.Variable.of(np.int32(0)), dt.Variable.of(np.ones(5, np.float32), layout("y"))
    assert compiled(count, calls, v).run(calls, v) == 5
    assert calls.numpy() == 6


def test_scan_and_call_module_work_with_variables():
    module = """func.func @main(%a: tensor<8xf32>) -> tensor<8xf32> {
      %0 = stablehlo.add %a, %a : tensor<8xf32>
      return %0 : tensor<8xf32>
    }"""

    def running(total, xs):
        def step(carry, x):
            total.assign_add(dt.call_module(module, x))
            return carry, total.read()

        return dt.scan(step, 0, xs)[1]

    total = dt.Variable.of(np.zeros(8, np.float32))
    program = compiled(running, total, A, xs=COLUMNS)
    equal(program.run(total, A), 2 * np.cumsum(A, 0))
    assert total.layout is layout("y")
    assert program.cost.wire_bytes == 0


def test_one_variable_may_be_given_twice_or_used_from_outside():
    v = dt.Variable.of(A, ROWS)

    def step(a, b):
        before = b.read()
        a.assign(before + 1)
        v.assign_add(b.read())
        return a.read() - before

    equal(compiled(step, v, v).run(v, v), A + 2)
    equal(v.numpy(), 2 * A + 2)


def test_an_outer_variable_may_first_be_used_in_a_loop():
    v = dt.Variable.of(A, ROWS)
    total = compiled(lambda: dt.fori_loop(0, 3, lambda i, total: (v.assign_add(A), total + v.read().sum())[1], 0)).run()
    assert total == 9 * A.sum()
    equal(v.numpy(), 4 * A)


@pytest.mark.parametrize(
    ("mode", "ufunc"),
    [
        ("add", np.add),
        ("sub", np.subtract),
        ("mul", np.multiply),
        ("min", np.minimum),
        ("max", np.maximum),
        ("update", None),
    ],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_gather_and_scatter(mode, ufunc, axis):
    table, rows = A[:7, :5].copy(), np.array([[4, 0], [-2, 0 if ufunc else 1]], np.int32)
    updates = np.take(table, rows, axis)[::-1] % 5

    def step(v, rows, updates):
        before = v.gather(rows, axis)
        v.scatter(rows, updates, mode, axis)
        return before

    v = dt.Variable.of(table, BLOCKS)
    program = compiled(step, v, rows, updates, rows=WHOLE)
    equal(program.run(v, rows, updates), np.take(table, rows, axis))
    key = (slice(None),) * axis + (rows,)
    ufunc.at(table, key, updates) if ufunc else table.__setitem__(key, updates)
    equal(v.numpy(), table)


def test_a_lookup_never_gathers_the_table():
    v = dt.Variable((4096, 8), layout=layout(("x", "y"), None))
    graph = dt.trace(lambda v, rows: v.scatter(rows, v.gather(rows), "add"), v, np.arange(4))
    assert 0 < dt.partition(graph).cost.wire_bytes <= 2 * 4 * 8 * 4


def test_reads_repeat_only_until_a_write():
    def step(v):
        first = v.read() + v.read()
        v.assign(first)
        return v.read()

    assert kinds(compiled(step, dt.Variable.of(A, ROWS))).count("read_variable") == 2


def test_a_loop_gathers_a_variable_once_if_it_never_writes_to_it():
    def power(w, x, trips):
        return dt.fori_loop(0, trips, lambda i, y: dt.relayout(y @ dt.relayout(w.read(), WHOLE), ROWS), x)

    w = dt.Variable.of(A / 256, ROWS)
    assert compiled(lambda w, x: power(w, x, 5), w, A, x=ROWS).cost.wire_bytes == A.nbytes / 2
    equal(compiled(lambda w, x: power(w, x, 0), fresh(), A).run(fresh(), A), A)


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(
    ("destroys", "problem"), [(False, "b is uninitialised"), (True, "b is read after it was destroyed")]
)
def test_a_failed_run_leaves_every_variable_as_it_was(is_sharded, destroys, problem):
    def step(a, b, c, x):
        a.assign_add(x)
        c.assign(x)
        if destroys:
            b.destroy()
        return dt.while_loop(lambda s: s < 1, lambda s: s + b.read().sum(), np.float32(0))

    a, b, c = dt.Variable.of(A, ROWS), dt.Variable.of(A) if destroys else fresh(), fresh()
    graph = dt.trace(step, a, b, c, A).annotate("x", ROWS)
    with pytest.raises(dt.DTensorError, match=rf"test_variables.py:\d+ \(read_variable_\d+\): the variable {problem}"):
        (dt.partition(graph) if is_sharded else graph).run(a, b, c, A)
    equal(a.numpy(), A)
    assert (b.is_initialized(), c.is_initialized(), c.layout) == (destroys, False, None)


def test_lazy_initialisation_and_destruction():
    def step(v, x, drop):
        dt.cond(v.is_initialized(), lambda: v.assign_add(x), lambda: v.assign(x))
        dt.cond(drop, v.destroy, lambda: None)

    v = fresh()
    program = compiled(step, v, A, False, x=BLOCKS)
    for drop in (False, True, False, False):
        program.run(v, A, drop)
        assert v.is_initialized() != drop
    equal(v.numpy(), 2 * A)


def test_variables_made_in_a_loop_are_new_in_every_trip():
    def body(i, total):
        v = dt.Variable(A.shape)
        was_set = v.is_initialized()
        v.assign(total)
        return v.read() + 1 + was_set

    equal(compiled(lambda x: dt.fori_loop(0, 3, body, x), A, x=ROWS).run(A), A + 3)


def test_check_compares_the_final_state():
    v = dt.Variable.of(A, ROWS)
    program = dt.partition(dt.trace(lambda v: v.assign(v.read() + 1), v))
    program.body.ops[-1].operands = [program.body.args[0], program.body.ops[0].results[0]]
    with pytest.raises(dt.CheckError, match="the variable v differs"):
        program.check(v)
    equal(v.numpy(), A)


def _traced(function, *args, **options):
    return lambda: dt.partition(dt.trace(function, *args, **{"mesh": MESH} | options))


def _carry_out(v):
    dt.fori_loop(0, 2, lambda i, old: dt.Variable.of(old.read()), v)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (_traced(lambda v: v.assign(A[0]), fresh()), r"holds float32\[8,8\], not float32\[8\]"),
        (_traced(lambda v: v.assign(A.astype(np.float64)), fresh()), "Cast the value to float32"),
        (_traced(lambda v: v.assign_add(0.5), dt.Variable((), np.int32)), "Cast the value to int32"),
        (_traced(lambda v: v.scatter([0], A[:1], "ad"), fresh()), "Did you mean 'add'"),
        (_traced(lambda v: 2 * v, fresh()), r"Call .read\(\)"),
        (_traced(lambda v: v, fresh()), r"Call .read\(\)"),
        (_traced(lambda v, x: x @ v, fresh(), A), r"Call .read\(\)"),
        (_traced(lambda v: v.assign(A), fresh(), mesh=None), "outside any cluster"),
        (lambda: fresh().assign(A), "outside any cluster"),
        (_traced(_carry_out, fresh()), "carried out of its trip"),
        (
            _traced(
                lambda a, b, p: dt.cond(p, lambda: a, lambda: b).read(),
                dt.Variable.of(A, ROWS),
                dt.Variable.of(A, COLUMNS),
                True,
            ),
            "a, b may be one and the same",
        ),
        (lambda: fresh().numpy(), "uninitialised"),
        (lambda: fresh().load(A[0]), "was given float32"),
        (lambda: dt.Variable((8,), layout=ROWS), "not a layout for a variable"),
        (lambda: _traced(lambda v: v.read(), fresh())().run(A), "is a variable of float32"),
        (
            lambda: _traced(lambda v: v.read(), dt.Variable.of(A, ROWS))().run(dt.Variable.of(A, COLUMNS)),
            "keeps its layout",
        ),
    ],
)
def test_errors(attempt, message):
    with pytest.raises(dt.DTensorError, match=message):
        attempt()


def test_a_deep_copy_is_independent():
    v = dt.Variable.of(A, ROWS)
    twin = copy.deepcopy(v)
    compiled(lambda v: v.assign_add(v.read()), v).run(v)
    equal(twin.numpy(), A)
    equal(v.numpy(), 2 * A)


def test_gather_clamps_outside_a_trace_too():
    equal(dt.Variable.of(A).gather([9, -1, -20, 2], axis=1), A[:, [7, 7, 0, 2]])


@pytest.mark.parametrize("its_layout", [None, ROWS])
def test_a_checkpoint_that_does_not_fit_changes_no_variable(tmp_path, its_layout):
    dt.save_checkpoint(tmp_path, {"u": A + 1, "v": A[:4]})
    u = dt.Variable(A.shape, A.dtype, its_layout)
    u.load(A)
    with pytest.raises(dt.DTensorError, match=r"float32\[8,8\]"):
        dt.load_checkpoint(tmp_path, {"u": u, "v": fresh()})
    equal(u.numpy(), A)
    assert dt.load_checkpoint(tmp_path, {"u": u})["u"] is u
    equal(u.numpy(), A + 1)
