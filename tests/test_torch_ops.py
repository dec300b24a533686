"""ATen ops, sharded unevenly, against PyTorch: their values, and their gradients."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dtensor as dt
from tests.torch_support import Function, assert_close, gradients_of, partition

torch.manual_seed(0)
X = torch.randn(3, 4, 7, 6)
KERNEL, SCALE = torch.randn(4, 2, 3, 2), torch.rand(4) + 0.5
INDEX = torch.randint(6, (3, 4, 7, 2))
NORMS = (0, 0.5, 1, 2, 3, torch.inf)
SPLIT = {"w0": ["data", None, "model", None]}


def written_through_views(x):
    y = x.clone()
    y[:, 1:3].mul_(2)
    y.transpose(2, 3)[..., 0] = 5
    y[1, :, 2:4] = x[0, :, :2].cos()
    return y


def attention(x, **options):
    return F.scaled_dot_product_attention(x, x[:, :2].sin(), x[:, 2:], enable_gqa=True, **options)


def written_through_masks(x):
    y = x.clone()
    y[x > 1] = x[0, 0, 0, 0]
    y[:, x[0, :, 0, 0] > 0] = x[:, :1, :1]
    return [y, x.index_put([x[..., 0] > 0], x[0, 0, 0], accumulate=True)]


def bags(table, **options):
    return F.embedding_bag(INDEX[0, 0].flatten(), table, torch.tensor([0, 5, 5, 6]), padding_idx=2, **options)


DIFFERENTIABLE = {
    "masked_writes": written_through_masks,
    "strided": lambda x: [(x[0, 0] * 2).fill_diagonal_(3), (x * 2).as_strided((4, 3), (1, 2), 5)],
    "repeated_indices": lambda x: [x.index_fill(2, INDEX[0, 0].flatten()[:6], x[0, 0, 0, 0]), x.take(INDEX - 3)],
    "distances": lambda x: [
        F.pdist(x[0, 0]),
        *(torch.cdist(x.round() + (x - x.detach()), X[0].round(), p) for p in NORMS),
    ],
    "bags": lambda x: [
        bags(x[0, 0], mode="mean"),
        bags(x[0, 1].clamp(max=0.1) + (x[0, 2] - x[0, 2].detach()), mode="max"),
        bags(x[0, 2], mode="sum", per_sample_weights=x[1].flatten()[:14]),
    ],
    "products": lambda x: [F.bilinear(x[..., 0], x[:, :, 0], x[0], x[0, :, 0, 0]), x[0, 0, 0, 0].addbmm(x[0], x[1].mT)],
    "vmap": lambda x: [torch.vmap(torch.inner, (2, None))(x, x[0, 0])],
    "gamma": lambda x: [(x.abs() + 1).digamma(), x.sgn()],
    "activations": lambda x: [F.gelu(x), F.gelu(x, approximate="tanh"), F.elu(x, 0.7), F.hardswish(x), F.softplus(x)],
    "arithmetic": lambda x: [torch.add(x, x[0], alpha=2), 2 - x, x**3, x.abs() ** 1.5, x % 0.7, x.clamp(-0.5, 0.3)],
    "reductions": lambda x: [x.var((0, 2)), x.amax(2), x.min(2).values, x.logsumexp(2), x.cumsum(2), x.norm(dim=2)],
    "shapes": lambda x: [x.flip(2), x.roll(2, 2), x[:, 1, 1::2], x.repeat(1, 1, 2, 1), x.tril(), *x.split(3, 2)],
    "padding": lambda x: [F.pad(x, (1, -1, 2, 0), value=3), F.pad(x, (1, 2, 2, 1), "reflect")],
    "indexing": lambda x: [
        x.gather(3, INDEX),
        x.scatter_add(3, INDEX, x[..., :2]),
        x[:, :, INDEX[0, 0, 0]],
        x.topk(2, 2)[0],
    ],
    "norms": lambda x: [F.layer_norm(x, [7, 6]), F.group_norm(x, 2, SCALE), F.instance_norm(x), F.rms_norm(x, [6])],
    "convolutions": lambda x, w: [
        F.conv2d(x, w, None, (2, 1), (1, 2), (1, 2), 2),
        F.conv_transpose2d(x, w, None, (2, 3), 1, (1, 0), 2),
        F.conv_transpose2d(x, w, None, 2, 1, 2, 1, 3),
    ],
    "pools": lambda x: [
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool2d(x, 2, 1, dilation=2),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.adaptive_avg_pool2d(x, (3, 3)),
    ],
    "by_decomposition": lambda x: [F.pad(x, (1, 2, 2, 1), "replicate"), F.interpolate(x, (9, 5), mode="bicubic")],
    "resampling": lambda x: [F.interpolate(x, scale_factor=2), F.interpolate(x, (9, 5), mode="bilinear")],
    "attention": lambda x: [attention(x, is_causal=True), attention(x, attn_mask=torch.ones(7, 7).tril(-1).bool())],
    "fft": lambda x: [torch.fft.irfft2(torch.fft.rfft2(x, norm="ortho") * 2j)],
    "in_place": lambda x: [written_through_views(x), (x + 1).relu_()],
    "detach": lambda x: [x * x.detach()],
}
OTHERS = {
    "promotion": lambda x: [x.int() / 2, x.long() * 0.5, x.half() * x.double().sum(), (x > 0) + 1, x.int() > 0.5],
    "integers": lambda x: [(x * 9).int() // -4, (x * 9).int() % -4, torch.div((x * 9).int(), 4, rounding_mode="trunc")],
    "orders": lambda x: [*x.round().sort(dim=2, descending=True, stable=True), x.argmin(), *x.cummax(2)],
    "pool_indices": lambda x: F.max_pool2d(x.round(), 3, 2, 1, return_indices=True),
    "masks": lambda x: [x.masked_fill(x > 0, -torch.inf), x.masked_scatter(x > 0, x * 2), (x > 1).any(2)],
    "byte_mask": lambda x: x.index_put([(x > 0).byte()], torch.tensor(3.0), accumulate=True),
    "rounded_first": lambda x: [(x + 999).softmax(2, dtype=torch.bfloat16), (x * 999).half() % 0.7, (x * 0).angle()],
    "narrow_writes": lambda x: ((x * 9).char() + 0).clamp_(max=x.argsort() * 100),
    "int_product": lambda x: torch._int_mm((x[0, 0] * 30).char(), (x[0, 1].T * 30).char()),
    "saturation": lambda x: (x * 999).to(torch.float8_e4m3fn).float(),
    "scaled_product": lambda x: torch.baddbmm(
        x[0, 0, 0, 0].half(), *[x[0, :, :6].sign().half() * 256] * 2, alpha=2**-8
    ),
    "empty": lambda x: [x[..., :0].softmax(3), F.group_norm(x[:0], 2)],
    "repeats": lambda x: x.repeat_interleave(torch.tensor([2, 0, 1, 3]), 1, output_size=6),
    "item": lambda x: x * (x.max().item() + 1) * max(x.argmax().item(), 2) ** -1,
    "loop": lambda x: torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y.sin()), (torch.tensor(0), x)),
    "branch": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
}


def sharded(model, **options):
    return partition(dt.from_torch(torch.export.export(model, ()), **options), SPLIT)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_values_and_gradients(name):
    def with_loss(*weights):
        results = DIFFERENTIABLE[name](*weights)
        return sum(y.sin().sum() for y in results), results

    model = Function(with_loss, X, *[KERNEL] * (name == "convolutions"))
    exported, want = torch.export.export(model, ()), model()
    assert_close(partition(dt.from_torch(exported), SPLIT).run(), want)
    got = partition(dt.from_torch(exported, gradients=True), SPLIT).run()
    assert_close(got, (want, gradients_of(want[0], model)))


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
def test_values(name):
    model = Function(OTHERS[name], X).requires_grad_(False)
    assert_close(sharded(model).run(), model())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.interpolate(x, scale_factor=2.1), "give size instead"),
        (lambda x: F.interpolate(x.byte(), (9, 5), mode="bilinear"), "of integers"),
        (lambda x: torch.linalg.cholesky_ex(x[:, :, :6]).info, "reads the info"),
        (torch.func.grad(lambda x: x.sin().sum()), "torch.func"),
        (lambda x: bags(x[0, 0], scale_grad_by_freq=True), "scale_grad_by_freq"),
        (lambda x: torch.histogramdd(x[0, 0, :, :2], [2, 2]).hist, "histogramdd"),
    ],
)
def test_what_would_differ_from_pytorch_is_refused(function, message):
    exported = torch.export.export(Function(lambda x: function(x).float().sum(), X), ())
    for gradients in (False, True):
        with pytest.raises(dt.DTensorError, match=message):
            dt.from_torch(exported, gradients=gradients)


def test_gradients_under_autocast():
    def loss(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            y = F.conv2d(F.conv2d(x, w, SCALE, padding=1, groups=2), w, SCALE, padding=(1, 0), groups=2)
            return F.scaled_dot_product_attention(y / 9, x, x).float().square().mean()

    model = Function(loss, X, KERNEL)
    assert_close(sharded(model, gradients=True).run(), (model(), gradients_of(model(), model)), 3e-2)


def test_classes_are_drawn_by_their_weights():
    def draws(weights):
        many = weights.expand(2000, 4)
        return torch.multinomial(weights, 2000, True), torch.multinomial(many, 3), torch.randint_like(many, 2, 5)

    weights = torch.tensor([1.0, 0, 3, 6])
    repeated, distinct, uniform = dt.from_torch(torch.export.export(Function(draws, weights), ())).run()
    for classes in (repeated, distinct[:, 0]):
        assert_close(np.bincount(classes) / 2000, weights.double() / 10, 0.08)
    assert (np.sort(distinct) == [0, 2, 3]).all() and set(uniform.flat) == {2, 3, 4}


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_recurrent_layers(layer):
    model, x = layer(6, 8, batch_first=True), X[0, :, :3]
    program = partition(dt.from_torch(torch.export.export(model, (x,))), {"weight_*": ["model", None]})
    assert_close(program.run(x), model(x))


def test_bfloat16_weights():
    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.GELU(), torch.nn.LayerNorm(8)).bfloat16()
    x = X.bfloat16()
    program = partition(dt.from_torch(torch.export.export(model, (x,))), {"0.weight": ["model", None]})
    assert_close(program.run(x), model(x), 2e-2)
