"""A third benchmark set, which the planner has not been tuned on. A case that it is tuned on moves to the second."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from casekit import Corpus, Program, gain, grad_step, normal, randint, specs, train_step, uniform, weight
from jax import lax
from jax.sharding import PartitionSpec as P
from main_set import rms_norm, xent

corpus = Corpus()
case = corpus.case


def conv(x, w, stride=1, padding="SAME", **options):
    space = "DHW"[5 - x.ndim :]
    numbers = (f"N{space}C", f"{space}IO", f"N{space}C")
    return lax.conv_general_dilated(x, w, (stride,) * len(space), padding, dimension_numbers=numbers, **options)


def attend(q, k, v, mask=None):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores if mask is None else jnp.where(mask, scores, -1e9)), v)


def heads(x):
    return x.reshape(*x.shape[:2], -1, 16)


def self_attention(x, qkv):
    return attend(*[heads(x @ qkv[i]) for i in range(3)]).reshape(x.shape)


@case(data=2, model=4)
def latent_attention():
    """Keys and values from a low-rank latent; gradients."""

    def loss(p, x):
        kv = jnp.einsum("bsc,chd->bshd", rms_norm(x @ p["down"], p["gain"]), p["up"])
        q = jnp.einsum("bsm,mhd->bshd", x, p["q"])
        out = attend(q, kv[..., :16], kv[..., 16:], jnp.tril(jnp.ones((64, 64), bool)))
        return jnp.mean((x + jnp.einsum("bshd,hdm->bsm", out, p["out"])) ** 2)

    params = {"down": weight((128, 32)), "gain": gain(32), "up": weight((32, 8, 32), P(None, "model"))}
    params |= {"q": weight((128, 8, 16), P(None, "model")), "out": weight((8, 16, 128), P("model"))}
    return grad_step(loss, params, normal((4, 64, 128), P("data")))


@case(data=4, model=2)
def low_rank_adapters():
    """Gradients of replicated adapters beside frozen, fully sharded weights."""

    def loss(p, frozen, x):
        h = jax.nn.gelu(x @ frozen[0] + x @ p[0] @ p[1])
        return jnp.mean((h @ frozen[1] + h @ p[2] @ p[3]) ** 2)

    params = [weight(shape) for shape in [(128, 8), (8, 512), (512, 8), (8, 128)]]
    frozen = weight((128, 512), P("data", "model")), weight((512, 128), P("model", "data"))
    return grad_step(loss, params, frozen, normal((8, 32, 128), P("data")))


@case(data=2, seq=4)
def cross_attention():
    """A few latents attend to a long, sharded sequence; gradients."""

    def loss(p, latents, x):
        q = jnp.broadcast_to(latents, (4, 16, 64)) @ p["q"]
        return jnp.mean(attend(heads(q), heads(x @ p["k"]), heads(x @ p["v"])) ** 2)

    params = {name: weight((64, 64)) for name in "qkv"}
    return grad_step(loss, params, normal((16, 64)), normal((4, 512, 64), P("data", "seq")))


@case(a=2, b=4)
def triangle_update():
    """The triangular product of a pair representation, sharded both ways; gradients."""

    def loss(p, z):
        return jnp.mean((z + jnp.einsum("ikc,jkc->ijc", jax.nn.sigmoid(z @ p[0]), z @ p[1]) @ p[2]) ** 2)

    return grad_step(loss, [weight((16, 16))] * 3, normal((64, 64, 16), P("a", "b")))


@case(x=8)
def axial_attention():
    """Attention along rows, then along the sharded columns."""

    def forward(p, x):
        x = (x + self_attention(x, p[0])).swapaxes(0, 1)
        return (x + self_attention(x, p[1])).swapaxes(0, 1)

    return Program(forward, (weight((2, 3, 32, 32), fan_in=32), normal((32, 64, 32), P("x"))), P("x"))


@case(data=2, seq=4)
def dilated_convolutions():
    """Gated causal convolutions along a sharded sequence; gradients."""

    def loss(p, x):
        for w, step in zip(p, [1, 2, 4, 8, 32], strict=True):
            value, gate = jnp.split(conv(x, w, padding=[(step, 0)], rhs_dilation=(step,)), 2, -1)
            x = x + jnp.tanh(value) * jax.nn.sigmoid(gate)
        return jnp.mean(x**2)

    return grad_step(loss, [weight((2, 16, 32))] * 5, normal((4, 512, 16), P("data", "seq")))


@case(x=2, y=4)
def depthwise_block():
    """A 7x7 depthwise convolution and an MLP, on an image sharded both ways; gradients."""

    def loss(p, x):
        h = rms_norm(conv(x, p["kernel"], feature_group_count=16), p["gain"])
        return jnp.mean((x + jax.nn.gelu(h @ p["up"]) @ p["down"]) ** 2)

    params = {"kernel": weight((7, 7, 1, 16)), "gain": gain(16), "up": weight((16, 64)), "down": weight((64, 16))}
    return grad_step(loss, params, normal((2, 48, 48, 16), P(None, "x", "y")))


@case(time=8)
def video_convolutions():
    """3-D convolutions and batch statistics, sharded in time; gradients."""

    def loss(p, x):
        h, dims = jax.nn.relu(conv(x, p[0])), (0, 1, 2, 3)
        return jnp.mean(conv((h - h.mean(dims)) / jnp.sqrt(h.var(dims) + 1e-5), p[1], 2) ** 2)

    params = [weight((3, 3, 3, 4, 8)), weight((3, 3, 3, 8, 8))]
    return grad_step(loss, params, normal((1, 32, 12, 12, 4), P(None, "time")))


@case(d=4)
def sinkhorn():
    """Optimal transport between two sharded point clouds."""

    def potentials(x, y):
        cost = ((x[:, None] - y) ** 2).sum(-1)

        def step(_, state):
            u = -jax.nn.logsumexp(state[1] - cost, 1)
            return u, -jax.nn.logsumexp(u[:, None] - cost, 0)

        return lax.fori_loop(0, 10, step, (jnp.zeros(256), jnp.zeros(128)))

    return Program(potentials, (normal((256, 4), P("d")), normal((128, 4), P("d"))), (P("d"), P("d")))


@case(a=2, b=4)
def power_iteration():
    """PageRank on a dense matrix that is sharded both ways."""

    def ranks(links, start):
        return lax.fori_loop(0, 12, lambda _, r: 0.15 / 256 + 0.85 * links @ r / (links @ r).sum(), start)

    return Program(ranks, (uniform((256, 256), P("a", "b")), uniform((256,), P("a"))), P("a"))


@case(d=8)
def sparse_products():
    """Repeated products with a matrix in coordinate form."""

    def power(rows, columns, entries, x):
        return lax.fori_loop(0, 5, lambda _, x: jax.ops.segment_sum(entries * x[columns], rows, 512), x)

    index = randint((4096,), 512, P("d"))
    return Program(power, (index, index, normal((4096,), P("d"), 0.3), normal((512,), P("d"))), P("d"))


@case(d=4)
def particle_filter():
    """Weighing and resampling sharded particles."""

    def estimates(x, seen, draws):
        weights = jax.nn.softmax(-((x - seen) ** 2).sum(-1))
        picks = jnp.searchsorted(jnp.cumsum(weights), draws, method="compare_all")
        return x[jnp.minimum(picks, 511)].mean(0), (weights[:, None] * x).sum(0)

    return Program(estimates, (normal((512, 6), P("d")), normal((6,)), uniform((512,), P("d"))), (P(), P()))


@case(data=2, model=4)
def random_field():
    """The forward algorithm of a linear-chain CRF with sharded states; gradients."""

    def loss(p, x):
        def step(alpha, emitted):
            return jax.nn.logsumexp(alpha[:, :, None] + p["moves"], 1) + emitted, None

        emitted = x @ p["emit"]
        return jax.nn.logsumexp(lax.scan(step, emitted[0], emitted[1:])[0], 1).mean()

    params = {"emit": weight((32, 64), P(None, "model")), "moves": normal((64, 64), P(None, "model"))}
    return grad_step(loss, params, normal((10, 8, 32), P(None, "data")))


@case(d=8)
def vector_quantiser():
    """An autoencoder whose codebook and batch share one axis; gradients."""

    def loss(p, x):
        z, codes = x @ p["encode"], p["codes"]
        nearest = codes[((z**2).sum(-1, keepdims=True) - 2 * z @ codes.T + (codes**2).sum(-1)).argmin(-1)]
        decoded = (z + lax.stop_gradient(nearest - z)) @ p["decode"]
        return jnp.mean((decoded - x) ** 2) + jnp.mean((nearest - lax.stop_gradient(z)) ** 2)

    params = {"encode": weight((64, 16)), "decode": weight((16, 64)), "codes": normal((1024, 16), P("d"))}
    return grad_step(loss, params, normal((256, 64), P("d")))


@case(data=2, model=4)
def sparse_autoencoder():
    """The top 8 of 2,048 sharded features; gradients."""

    def loss(p, x):
        strengths, features = lax.top_k(x @ p[0], 8)
        return jnp.mean((jnp.einsum("bk,bkd->bd", strengths, p[1][features]) - x) ** 2)

    params = [weight((64, 2048), P(None, "model")), weight((2048, 64), P("model"))]
    return grad_step(loss, params, normal((64, 64), P("data")))


@case(data=4, model=2)
def factored_moments():
    """An Adafactor step, with replicated row and column statistics."""

    def step(w, rows, columns, x):
        g = jax.grad(lambda w: jnp.mean(jnp.tanh(x @ w) ** 2))(w)
        rows, columns = 0.9 * rows + 0.1 * (g * g).mean(1), 0.9 * columns + 0.1 * (g * g).mean(0)
        update = g / jnp.sqrt(rows[:, None] * columns / rows.mean())
        return w - 1e-3 * update / jnp.maximum(1, jnp.sqrt((update * update).mean())), rows, columns

    state = weight((128, 256), P("data", "model")), uniform((128,), low=0.1), uniform((256,), low=0.1)
    return Program(step, (*state, normal((512, 128), P("data"))), specs(state))


@case(d=8)
def two_sided_preconditioner():
    """Shampoo's statistics and their product with a gradient, all split by rows."""

    def step(left, right, g):
        left, right = left + g @ g.T, right + g.T @ g
        return left, right, left @ g @ right

    args = tuple(normal(shape, P("d")) for shape in [(64, 64), (256, 256), (64, 256)])
    return Program(step, args, specs(args))


@case(data=2, space=4)
def fourier_operator():
    """A layer that mixes the lowest modes of a sharded field; gradients."""

    def loss(p, x):
        modes = jnp.einsum("bxyi,xyio->bxyo", jnp.fft.rfft2(x, axes=(1, 2))[:, :8, :8], p["modes"])
        field = jnp.fft.irfft2(jnp.pad(modes, ((0, 0), (0, 56), (0, 25), (0, 0))), (64, 64), axes=(1, 2))
        return jnp.mean((field + x @ p["skip"]) ** 2)

    params = {"modes": normal((8, 8, 4, 4)), "skip": weight((4, 4))}
    return grad_step(loss, params, normal((2, 64, 64, 4), P("data", "space")))


@case(x=2, y=4)
def lattice_boltzmann():
    """Collision and streaming in nine directions."""
    velocities = [(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0), (1, 1), (-1, 1), (-1, -1), (1, -1)]

    def step(_, f):
        f = f + 0.5 * (f.mean(0) - f)
        return jnp.stack([jnp.roll(f[i], shift, (0, 1)) for i, shift in enumerate(velocities)])

    cells = P(None, "x", "y")
    return Program(functools.partial(lax.fori_loop, 0, 4, step), (uniform((9, 64, 64), cells),), cells)


@case(time=8)
def advantage_estimation():
    """A reverse scan along sharded time; gradients."""

    def loss(p, seen, rewards):
        values = (jnp.tanh(seen @ p[0]) @ p[1])[..., 0]
        errors = rewards[:-1] + 0.99 * values[1:] - values[:-1]
        gains = lax.scan(lambda later, error: (error + 0.9 * later,) * 2, jnp.zeros(16), errors, reverse=True)[1]
        return jnp.mean((gains - gains.mean()) / gains.std() * values[:-1])

    params = [weight((32, 64)), weight((64, 1))]
    return grad_step(loss, params, normal((64, 16, 32), P("time")), normal((64, 16), P("time")))


@case(data=2, model=4)
def nucleus_mass():
    """Top-p filtering of a sharded vocabulary."""

    def mass(h, head):
        p = jax.nn.softmax(h @ head)
        ordered = -jnp.sort(-p)
        least = jnp.take_along_axis(ordered, (jnp.cumsum(ordered, -1) < 0.9).sum(-1, keepdims=True), -1)
        return jnp.where(p >= least, p, 0).sum(-1)

    return Program(mass, (normal((8, 32), P("data")), weight((32, 2048), P(None, "model"))), P("data"))


@case(data=2, model=4)
def paged_attention():
    """One decoding step through a table of cache pages."""

    def step(q, keys, values, pages):
        return attend(q, keys[pages].reshape(8, 64, 4, 16), values[pages].reshape(8, 64, 4, 16))

    cache, q = normal((128, 8, 4, 16), P(None, None, "model")), normal((8, 1, 4, 16), P("data", None, "model"))
    return Program(step, (q, cache, cache, randint((8, 8), 128, P("data"))), q.spec)


@case(data=2, expert=4)
def expert_choice():
    """Each expert picks its tokens; gradients."""

    def loss(p, x):
        gates, picks = lax.top_k(jax.nn.softmax(x @ p["router"]).T, 32)
        y = jnp.einsum("ech,ehd->ecd", jax.nn.relu(jnp.einsum("ecd,edh->ech", x[picks], p["up"])), p["down"])
        return jnp.mean(x.at[picks].add(gates[..., None] * y) ** 2)

    params = {"up": weight((8, 64, 128), P("expert"), 64), "down": weight((8, 128, 64), P("expert"), 128)}
    return grad_step(loss, params | {"router": weight((64, 8))}, normal((256, 64), P(("data", "expert"))))


@case(d=8)
def meta_learning():
    """Gradients through an inner step for each task, with weights and tasks on one axis."""

    def error(p, x, y):
        return jnp.mean((jnp.tanh(x @ p[0]) @ p[1] - y) ** 2)

    def adapted(p, x, y):
        stepped = jax.tree.map(lambda w, g: w - 0.1 * g, p, jax.grad(error)(p, x[:8], y[:8]))
        return error(stepped, x[8:], y[8:])

    def loss(p, x, y):
        return jax.vmap(adapted, (None, 0, 0))(p, x, y).mean()

    params = [weight((32, 128), P(None, "d")), weight((128, 8), P("d"))]
    return grad_step(loss, params, normal((16, 16, 32), P("d")), normal((16, 16, 8), P("d")))


@case(data=2, height=4)
def shifted_windows():
    """Attention in 4x4 windows, then in shifted ones; gradients."""

    def loss(p, x):
        for qkv, shift in zip(p, (0, 2), strict=True):
            windows = jnp.roll(x, (-shift, -shift), (1, 2)).reshape(2, 8, 4, 8, 4, 32).swapaxes(2, 3)
            mixed = self_attention(windows.reshape(128, 16, 32), qkv).reshape(windows.shape)
            x = x + jnp.roll(mixed.swapaxes(2, 3).reshape(x.shape), (shift, shift), (1, 2))
        return jnp.mean(x**2)

    return grad_step(loss, [weight((3, 32, 32), fan_in=32)] * 2, normal((2, 32, 32, 32), P("data", "height")))


@case(d=8)
def tree_level():
    """One level of a boosted tree, from histograms of sharded rows."""

    def grow(bins, gradients, nodes):
        sums = jnp.zeros((4, 16, 32)).at[nodes[:, None], jnp.arange(16), bins].add(gradients[:, None])
        best = (jnp.cumsum(sums, -1) ** 2).reshape(4, -1).argmax(-1)
        return 2 * nodes + (jnp.take_along_axis(bins, (best // 32)[nodes][:, None], 1)[:, 0] > (best % 32)[nodes])

    args = randint((2048, 16), 32, P("d")), normal((2048,), P("d")), randint((2048,), 4, P("d"))
    return Program(grow, args, P("d"))


@case(d=4)
def quantum_gates():
    """Gates on a state vector of 12 qubits, some of them on the sharded ones."""

    def circuit(state, gate):
        state = state.reshape((2,) * 12)
        for qubit in (0, 5, 1, 11, 0):
            state = jnp.moveaxis(jnp.tensordot(gate, state, (1, qubit)), 0, qubit)
        return state.reshape(-1)

    return Program(circuit, (normal((4096,), P("d"), dtype="complex64"), normal((2, 2), dtype="complex64")), P("d"))


@case(data=2, model=2, seq=2)
def token_shift():
    """An Adam step of a token-shifting MLP with a tied embedding, on three axes."""

    def loss(p, tokens, targets):
        h = p["embed"][tokens]
        mixed = 0.5 * h + 0.5 * jnp.pad(h, ((0, 0), (1, 0), (0, 0)))[:, :-1]
        return xent((h + jax.nn.relu(mixed @ p["up"]) ** 2 @ p["down"]) @ p["embed"].T, targets)

    params = {"up": weight((64, 256), P("data", "model")), "down": weight((256, 64), P("model", "data"))}
    tokens = randint((4, 64), 1000, P("data", "seq"))
    return train_step(loss, params | {"embed": normal((1000, 64), P("model", "data"), 0.1)}, tokens, tokens)
