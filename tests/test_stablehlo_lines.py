"""The short cuts for lines that repeat, which must give what the full parser gives."""

import random
import re

import numpy as np
import pytest

import dtensor as dt
from dtensor.frontends.stablehlo.lines import LineReader
from dtensor.frontends.stablehlo.reader import Reader

TYPES = {"S": "tensor<f32>", "V": "tensor<4xf32>", "W": "tensor<6xf32>", "M": "tensor<4x6xf32>"}


def read(*lines):
    """The first of `lines` is line 2 of m.mlir."""
    text = "\n".join(["func.func @main(%s: S, %v: V, %w: W, %m: M, %i: tensor<i32>) {", *lines, "return", "}"])
    return dt.read_stablehlo(re.sub(r"\b[SVWM]\b", lambda name: TYPES[name[0]], text), "m.mlir")


def outcome(lines):
    try:
        return [(op.kind, op.attrs, repr([*op.operands, *op.results]), op.location) for op in read(*lines).ops]
    except dt.DTensorError as error:
        return str(error)


NEGATE = "%0 = stablehlo.negate %v : V"
READABLE = {
    "a percent sign in a string": [
        '%0 = stablehlo.custom_call @f() {note = "5% off"} : () -> V',
        '%1 = stablehlo.custom_call @f() {note = "5% on"} : () -> W',
    ],
    "a name that starts with another": ["%vé = stablehlo.abs %v : V", "%1 = stablehlo.negate %vé : V"],
    "a type in a comment": [f"{NEGATE} // was : tensor<4xfloat>"],
    "two statements on a line": [f"{NEGATE} stablehlo.custom_call @f(%v) : (V) -> V"],
    "a statement after a location": [f'{NEGATE} loc(unknown) "my.print"(%v) : (V) -> ()'],
    "a space after a location": [f'%{i} = stablehlo.negate %v : V loc("model.py":7:1) ' for i in range(2)],
    "brackets that close on the next line": [
        line for i in range(120) for line in (f"%{i} = stablehlo.abs %v, k = [1 : V", "] : V")
    ],
    "more lines than a batch": [f"%{i} = stablehlo.add %v, %{i - 1 if i else 'v'} : V" for i in range(300)],
    "clauses of every plain form": [
        "%0 = stablehlo.dot_general %v, %m, contracting_dims = [0] x [0], precision = [HIGH, DEFAULT] : (V, M) -> W",
        "%1 = stablehlo.slice %m [0:4, 1:6:2] : (M) -> tensor<4x3xf32>",
        "%2 = stablehlo.pad %v, %s, low = [-1], high = [3], interior = [0] : (V, S) -> W",
        "%3 = stablehlo.compare LT, %v, %v, TOTALORDER : (V, V) -> tensor<4xi1>",
        "%4 = stablehlo.select %3, %v, %v : tensor<4xi1>, V",
        "%5 = stablehlo.reduce(%m init: %s) applies stablehlo.maximum across dimensions = [1] : (M, S) -> V",
        "%6 = stablehlo.iota dim = 1 : M",
        "%7 = stablehlo.complex %v, %v : tensor<4xcomplex<f32>>",
    ],
    "scalars at the ends of their ranges": [
        f"%{i} = stablehlo.constant dense<{text}> : tensor<{dtype}>"
        for i, (text, dtype) in enumerate(
            [("-999999999", "i32"), ("4294967295", "i32"), ("9.9E+29", "f32"), ("1.0e+39", "f32"), ("1.0e-60", "f32")]
        )
    ],
    "a location after lines that have none": [
        NEGATE,
        '%1 = stablehlo.negate %v : V loc("é.py":7:1)',
        "%2" + NEGATE[2:],
    ],
    "a result with a count of one": [f"%{i}:1 = stablehlo.negate %{f'{i - 1}#0' if i else 'v'} : V" for i in range(3)],
    "a reducer on the next line": [
        "%0 = stablehlo.reduce (%v init: %s) across dimensions = [0] : (V, S) -> S",
        "reducer(%a: S, %b: S) {",
        "%1 = stablehlo.add %a, %b : S",
        "stablehlo.return %1 : S",
        "}",
    ],
}
WRONG = {
    "an unknown type": [NEGATE, "%1 = stablehlo.negate %v : tensor<4xfloat>"],
    "a line with a location": [NEGATE, '%1 = stablehlo.add %v, %w : V loc("model.py":7:1)'],
    "an open bracket": [NEGATE, "%1 = stablehlo.transpose %v, dims = [0% : (V) -> V"],
    "an operand with no name": [NEGATE, "%1 = stablehlo.negate %v, % : V"],
    "another result": [NEGATE, "%1 = stablehlo.negate %w : V"],
    "operands that differ": ["%0 = stablehlo.add %v, %v : V", "%1 = stablehlo.add %w, %v : W"],
    "other operands than declared": ["%0 = stablehlo.abs %v : (V) -> V", "%1 = stablehlo.abs %w : (V) -> W"],
    "a reshape that loses elements": [
        "%0 = stablehlo.reshape %v : (V) -> tensor<2x2xf32>",
        "%1 = stablehlo.reshape %w : (W) -> tensor<2x2xf32>",
    ],
    "a broadcast that does not fit": [
        "%0 = stablehlo.broadcast_in_dim %v, dims = [0] : (V) -> M",
        "%1 = stablehlo.broadcast_in_dim %w, dims = [0] : (W) -> M",
    ],
    "a loop with its attributes missing": [NEGATE, "%1 = stablehlo.while(%a = %v) : V attributes cond {"],
    "a call of nothing": [NEGATE, "%1 = call @missing(%v) : (V) -> V"],
    "a call with too few results": [NEGATE, "%1:3 = call @main(%v) : (V) -> (V, V)"],
    "a call that declares other operands": [NEGATE, "%1 = call @main(%v) : (W) -> V"],
    "two numbers for one": [NEGATE, "%1 = stablehlo.iota dim = 0 x 1 : V"],
    "a constant named twice": ["%0 = stablehlo.constant dense<1.0> : S"] * 2,
}


@pytest.mark.parametrize("name", READABLE | WRONG)
def test_the_short_cuts_agree_with_the_full_parser(monkeypatch, name):
    lines = (READABLE | WRONG)[name]
    quick = outcome(lines)
    assert quick.startswith("m.mlir:3: ") if name in WRONG else isinstance(quick, list)
    monkeypatch.setattr(LineReader, "statements", Reader.statements)
    assert quick == outcome(lines)


@pytest.mark.parametrize("seed", range(4))
def test_the_short_cuts_agree_with_the_full_parser_on_damaged_lines(monkeypatch, seed):
    rng, lines, damaged = random.Random(seed), READABLE["clauses of every plain form"], []
    for line in rng.choices([*lines, "%0:2 = call @main(%v, %w) : (V, W) -> (V, W)"], k=300):
        at = rng.randrange(len(line))
        damaged.append(line[:at] + rng.choice(["", *" ,:=()[]<>x-.1a%", " x ", "init"]) + line[at + rng.randrange(3) :])
    quick = [outcome([*lines[3:4], line]) for line in damaged]
    assert {type(result) for result in quick} == {list, str}
    monkeypatch.setattr(LineReader, "statements", Reader.statements)
    assert quick == [outcome([*lines[3:4], line]) for line in damaged]


def test_scalar_constants_are_shared_within_a_block_only():
    def sum_of_twos(prefix):
        twos = [f"%{prefix}{i} = stablehlo.constant dense<2.0> : S" for i in range(2)]
        return [*twos, f"%{prefix} = stablehlo.add %{prefix}0, %{prefix}1 : S"]

    branch = ["%n = stablehlo.negate %s : S", *sum_of_twos("b"), "stablehlo.return %b : S"]
    case = ['%0 = "stablehlo.case"(%i) ({', *branch, "}, {", *branch, "}) : (tensor<i32>) -> S"]
    graph = read(*sum_of_twos("a"), *case, *sum_of_twos("c"))
    graph.verify()
    two, before, case_op, after = graph.body.ops
    assert {*before.operands, *after.operands} == {*two.results}
    for region in case_op.regions:
        _, own, add = region.ops
        assert {*add.operands} == {*own.results}


def test_constants_that_differ_in_sign_or_type_are_not_shared():
    spellings = ["dense<0.0> : S", "dense<-0.0> : S", "dense<0.0> : tensor<f16>"]
    graph = read(*(f"%{i} = stablehlo.constant {text}" for i, text in enumerate(spellings * 2)))
    assert [op.results[0].dtype for op in graph.ops] == [np.float32, np.float32, np.float16]


@pytest.mark.parametrize(("group", "count"), [([], 1), (["sdy.sharding_group %0 group_id=0 : V"], 2)])
def test_broadcasts_of_a_scalar_are_shared_unless_a_group_names_one(group, count):
    graph = read(*(f"%{i} = stablehlo.broadcast_in_dim %s, dims = [] : (S) -> V" for i in range(2)), *group)
    assert [op.kind for op in graph.ops].count("broadcast_in_dim") == count


def test_a_sharding_is_read_among_an_ops_properties():
    sharding = 'sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>'
    body = f'%0 = "stablehlo.abs"(%v) <{{{sharding}}}> : (V) -> V\nreturn %0 : V'
    text = f'sdy.mesh @mesh = <["x"=2]>\nfunc.func @main(%v: V) -> V {{\n{body}\n}}'.replace("V", TYPES["V"])
    assert dt.propagate(dt.read_stablehlo(text)).layout("arg0").spec == ["x"]
