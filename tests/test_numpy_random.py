"""dt.random gives jax.random's numbers, under any layout."""

import random

import jax
import ml_dtypes
import numpy as np
import pytest

import dtensor as dt
from tests.numpy_support import assert_same, assert_traces

LOGITS = np.random.default_rng(0).normal(size=(9, 5)).astype(np.float32)
DRAWS = {
    "split": lambda lib, key: lib.split(key, 3),
    "fold_in": lambda lib, key: lib.fold_in(key, 7),
    "bits": lambda lib, key: (lib.bits(key, (5, 3)), lib.bits(key, (5, 3), np.uint8)),
    "uniform": lambda lib, key: lib.uniform(key, (5, 3), np.float32, -2, 3),
    "bfloat16": lambda lib, key: lib.uniform(key, (5, 3), ml_dtypes.bfloat16),
    "normal": lambda lib, key: lib.normal(key, (5, 3)),
    "bernoulli": lambda lib, key: lib.bernoulli(key, 0.3, (5, 3)),
    "randint": lambda lib, key: lib.randint(key, (5, 3), -3, 1000),
    "narrow categorical": lambda lib, key: lib.categorical(key, LOGITS.astype(ml_dtypes.bfloat16)).astype(np.int32),
    "categorical": lambda lib, key: lib.categorical(key, LOGITS).astype(np.int32),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_match_jax(name):
    with jax.enable_x64(False):
        want = DRAWS[name](jax.random, jax.random.PRNGKey(42))
    assert_same(DRAWS[name](dt.random, dt.random.key(42)), want)
    assert_traces(lambda seed: DRAWS[name](dt.random, dt.random.key(seed)), 42, want=want, rng=random.Random(name))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_bernoulli_draws_in_the_dtype_of_its_probabilities(dtype):
    p = np.linspace(0, 1, 99).astype(dtype)
    with jax.enable_x64():
        assert_same(dt.random.bernoulli(dt.random.key(7), p), jax.random.bernoulli(jax.random.key(7), p))


def test_doubles_use_all_their_bits():
    sample = dt.random.normal(dt.random.key(2**40), 20_000, np.float64)
    assert abs(sample.mean()) < 0.03 and abs(sample.std() - 1) < 0.03 and (sample != sample.astype("f4")).all()


def test_randint_covers_a_whole_dtype():
    assert len(np.unique(dt.random.randint(dt.random.key(0), 5000, -128, 128, np.int8))) == 256


def test_each_device_makes_only_its_shard_even_past_32_bit_positions():
    mesh = dt.Mesh({"x": 64, "y": 64})
    graph = dt.trace(lambda key: dt.random.normal(key, (2**17, 2**17)), dt.random.key(0))
    program = dt.partition(graph.annotate("out0", dt.Layout(["x", "y"], mesh)))
    assert program.cost.wire_bytes == 0
    assert max(x.type.size for op in program.ops for x in op.results) == 2**22
