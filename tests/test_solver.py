"""Settle against brute force."""

import itertools
import random

import numpy as np
import pytest

import dtensor as dt
from dtensor.passes.solving.solver import minimise
from dtensor.passes.solving.symmetry import fold
from tests.support import random_layout


def total(factors, choices):
    return sum(table[tuple(choices[v] for v in scope)] for scope, table in factors)


def random_problem(seed, count=8):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 4, count).tolist()
    scopes = [tuple(sorted(rng.choice(count, rng.integers(1, 4), replace=False).tolist())) for _ in range(2 * count)]
    return sizes, [(scope, rng.random([sizes[v] for v in scope])) for scope in scopes]


def brute_force(sizes, factors):
    return min(total(factors, choices) for choices in itertools.product(*map(range, sizes)))


@pytest.mark.parametrize("seed", range(10))
def test_elimination_is_exact(seed):
    sizes, factors = random_problem(seed)
    assert total(factors, minimise(sizes, factors)) == pytest.approx(brute_force(sizes, factors))


def test_bounded_tables_stay_close_to_the_optimum():
    problems = [random_problem(seed) for seed in range(10)]
    gaps = [total(f, minimise(sizes, f, max_work=27)) / brute_force(sizes, f) for sizes, f in problems]
    assert np.mean(gaps) < 1.03


def test_a_long_ladder_folds_to_a_few_decisions_at_the_same_cost():
    along, across, end = np.array([[0.0, 3], [3, 0]]), np.array([[2.0, 0], [1, 2]]), np.array([9.0, 0])
    rungs = [((v, v + 1), across) for v in range(0, 2000, 2)]
    factors = [((0,), end), *rungs, *(((v, v + 2), along) for v in range(1998))]
    classes, sizes, folded = fold([2] * 2000, factors)
    choices = minimise(sizes, folded)
    assert len(sizes) < 100
    assert total(factors, [choices[c] for c in classes]) == total(factors, minimise([2] * 2000, factors))


def random_graph(rng, mesh):
    steps = [(rng.choice("@+*tT"), rng.random(), rng.random()) for _ in range(4)]

    def function(x, y):
        values = [x, y]
        for kind, first, second in steps:
            a, b = (values[int(pick**0.5 * len(values))] for pick in (first, second))
            values.append(
                a @ b
                if kind == "@"
                else a + b
                if kind == "+"
                else a * b
                if kind == "*"
                else a.T
                if kind == "T"
                else np.tanh(a)
            )
        return values[-2:]

    graph = dt.trace(function, *[dt.TensorType((8, 8))] * 2)
    for name in ("x", "y", "out0", "out1"):
        graph.annotate(name, random_layout(rng, mesh, 2))
    return graph


@pytest.mark.parametrize("seed", range(25))
def test_no_other_choice_of_strategies_sends_less(seed):
    plan = dt.propagate(random_graph(random.Random(seed), dt.Mesh({"x": 2, "y": 2})))
    nodes = list(plan.choices)
    offers = [plan.candidates[node].strategies for node in nodes]
    costs = [
        dt.expand(plan.with_choices(dict(zip(nodes, picks, strict=True)))).cost for picks in itertools.product(*offers)
    ]
    assert dt.expand(plan).cost.wire_bytes == min(cost.wire_bytes for cost in costs)
