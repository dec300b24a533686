"""MLIR's spelling of types, strings and dense constants."""

from __future__ import annotations

import functools
import re

import numpy as np

from dtensor.limits import MAX_RANK
from expanders.core.signature import require
from expanders.kernels.scalars import bit_width
from layouts import Array, DTensorError, TensorType
from layouts.errors import did_you_mean
from layouts.shards import ceil_div
from layouts.types import DTYPES, DYNAMIC, DType, kind_of


def _element_name(name: str) -> str:
    if small_float := re.fullmatch(r"float(\d)_(\w+)", name):
        return f"f{small_float[1]}{small_float[2].upper()}"
    special = {"bool": "i1", "complex64": "complex<f32>", "complex128": "complex<f64>"}
    return special.get(name) or name.replace("float", "f").replace("int", "i")


ELEMENT_NAMES = {dtype: _element_name(name) for name, dtype in DTYPES.items()}
_ELEMENTS = {name: dtype for dtype, name in ELEMENT_NAMES.items()} | {"i1": DTYPES["bool"], "index": DTYPES["int64"]}
_ELEMENTS |= {f"s{name}": dtype for name, dtype in _ELEMENTS.items() if kind_of(dtype) == "i"}

TOKEN = TensorType((0,), bool)
"""Stands for !stablehlo.token, which holds no data; the order of a block already orders its effects."""

_TENSOR = re.compile(r"tensor<((?:(?:[0-9]{1,18}|\?)x)*+)([^,]*?)(?:,.*)?>")
_DYNAMIC_TEXT = str(DYNAMIC)
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_MODEST_FLOAT = re.compile(r"dense<-?[0-9]\.[0-9]++(?:[eE](?:-[0-9]++|\+[0-2][0-9]))?>").fullmatch
_MODEST_INTEGER = re.compile(r"dense<-?[0-9]{1,9}>").fullmatch
_SURELY_FITS = {
    DTYPES[f"{kind}{bits}"]: fits
    for kind, fits in (("float", _MODEST_FLOAT), ("int", _MODEST_INTEGER))
    for bits in (32, 64)
}
"""The commonest constants, which need no check of their range."""
_SEPARATORS = str.maketrans("[](),", "     ")


@functools.lru_cache(1 << 14)
def tensor_type(text: str) -> TensorType:
    match = _TENSOR.fullmatch(text.replace(" ", ""))
    if not match or match[2] not in _ELEMENTS:
        require("!quant" not in text, f"{text} is a quantised type", "Export the model with float or integer types.")
        require("*" not in text, f"{text} has no rank", "Give every tensor a rank; sizes may be `?`.")
        raise DTensorError(f"{text[:80]} is not a tensor type", did_you_mean(match[2] if match else "", _ELEMENTS))
    shape = tuple(map(int, match[1].replace("?", _DYNAMIC_TEXT).split("x")[:-1]))
    if len(shape) > MAX_RANK:
        raise DTensorError(f"a tensor has over {MAX_RANK} dimensions", "Merge some of them.")
    return TensorType.of(shape, _ELEMENTS[match[2]])


def unquote(token: str) -> str:
    """The text of a string token, or a bare name as it is. Escapes stand for the bytes of UTF-8."""
    text = token[1:-1] if token.startswith('"') else token
    if "\\" not in text:
        return text

    def unescape(match: re.Match[bytes]) -> bytes:
        code = match[1]
        return bytes([int(code, 16)]) if len(code) == 2 else {b"n": b"\n", b"t": b"\t"}.get(code, code)

    return _ESCAPE.sub(unescape, text.encode(errors="replace")).decode(errors="replace")


def dense_array(token: str, tensor: TensorType) -> Array:
    """The elements of `dense<...>`: an array of the tensor's shape, or a scalar if one value fills it."""
    if (fits := _SURELY_FITS.get(tensor.dtype)) and tensor.is_static and fits(token):
        return np.array((float if "." in token else int)(token[6:-1]), tensor.dtype)
    require(
        token.startswith("dense<") and token != "dense<...>",
        "the values of this constant were left out when the module was printed",
        "Print it again with no limit on large constants, or pass the array as an argument.",
    )
    if not tensor.is_static:
        raise DTensorError(f"a constant cannot have the type {tensor}", "Give it a static shape.")
    content = token[6:-1].strip()
    try:
        flat = _from_hex(content[3:-1], tensor) if content.startswith('"0x') else _from_words(content, tensor.dtype)
        return flat.reshape(() if flat.size == 1 and not content.startswith("[") else tensor.shape)
    except (ValueError, OverflowError, KeyError):
        raise DTensorError(
            f"dense<{content[:40]}{'...' * (len(content) > 40)}> is not a {tensor}",
            "Give one value of that type, or one for each element.",
        ) from None


def _from_hex(digits: str, tensor: TensorType) -> Array:
    raw = np.frombuffer(bytes.fromhex(digits), np.uint8)
    if tensor.dtype != bool:
        return raw.view(tensor.dtype)
    if len(raw) == tensor.size or (len(raw) == 1 and raw[0] in (0, 255)):
        return raw.astype(bool)
    if len(raw) != ceil_div(tensor.size, 8):
        raise ValueError
    return np.unpackbits(raw, count=tensor.size, bitorder="little").view(bool)


def _from_words(content: str, dtype: DType) -> Array:
    words, kind = content.translate(_SEPARATORS).split(), kind_of(dtype)
    if kind == "b":
        return np.array([{"true": True, "1": True, "false": False, "0": False}[word] for word in words], bool)
    if kind in "iu":
        numbers = [int(word, 16 if "x" in word else 10) for word in words]
        # A signless type takes both the signed and the unsigned spelling of its bits.
        span = 1 << bit_width(dtype)
        if numbers and not -span // 2 <= min(numbers) <= max(numbers) < span:
            raise OverflowError
        return np.array([n % (1 << 64) for n in numbers], np.uint64).astype(dtype)
    real = np.finfo(dtype).dtype if kind == "c" else dtype
    with np.errstate(over="ignore"):
        values = np.array([0.0 if "x" in word else float(word) for word in words]).astype(real)
    if "x" in content:
        patterns = {i: int(word, 16) for i, word in enumerate(words) if "x" in word}
        values.view(f"u{real.itemsize}")[list(patterns)] = list(patterns.values())
    return values.view(dtype)
