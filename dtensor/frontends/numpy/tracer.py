"""The traced array: it looks like an ndarray, and records ops through NumPy's dispatch protocols."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from dtensor.frontends.numpy.context import active, refusal
from dtensor.frontends.numpy.dispatch import LOWERINGS, call_reporting, find_lowering, unsupported
from dtensor.ir.ops import Value
from layouts import DTensorError, Shape
from layouts.types import DType

PYTHON_NUMBERS = (int, float, complex)
Method = Callable[..., Any]


class View(NamedTuple):
    """How an array derives from `base`. `write(base, new)` is the base once the view holds `new`."""

    base: Tracer
    read: Callable[[Value], Value]
    write: Callable[[Value, Value], Value] | None  # None if read-only
    key: object = None  # the index that made it


class _Memory:
    """Counts the writes to arrays that NumPy would, or might, store in one buffer."""

    __slots__ = ("writes",)

    def __init__(self) -> None:
        self.writes = 0


class _MissingAttribute(DTensorError, AttributeError):
    """Also an AttributeError, so that hasattr works."""


def is_weak(x: object) -> bool:
    """Whether `x` is a Python number, or stands for one: it adopts the precision of the array that it meets."""
    return type(x) in PYTHON_NUMBERS or (isinstance(x, Tracer) and x.weak)


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Method:
    def method(*operands: Any) -> Any:
        result = operands[0].__array_ufunc__(ufunc, "__call__", *(operands[::-1] if reflected else operands))
        if all(map(is_weak, operands)):
            for x in result if isinstance(result, tuple) else [result]:
                x.weak = x.dtype != bool
        return result

    return method


def _arithmetic(ufunc: np.ufunc) -> tuple[Method, Method, Method]:
    forward = _operator(ufunc)

    def in_place(self: Tracer, other: Any) -> Any:
        # NumPy's scalars are immutable, so `total += x` rebinds the name.
        return ufunc(self, other, out=self) if self.ndim else forward(self, other)

    return forward, _operator(ufunc, reflected=True), in_place


def _method(function: Callable[..., Any]) -> Method:
    return lambda self, *args, **kwargs: self.__array_function__(function, (), (self, *args), kwargs)


def _no_data(what: str, remedy: str) -> Method:
    def refuse(self: Tracer, *_: Any, **__: Any) -> NoReturn:
        raise refusal(f"{what} needs the data of a traced {self.type}, which is not known until the run", remedy)

    return refuse


class Tracer:
    """An array with a shape and a dtype but no data. Writing to it rebinds it, and its views, to new SSA values."""

    __slots__ = ("_block", "_memory", "_value", "_writes_seen", "origin", "type", "weak")

    def __init__(self, value: Value, weak: bool = False) -> None:
        self._value, self.type, self.weak = value, value.type, weak
        self._block = active().block
        self._memory, self._writes_seen = _Memory(), 0
        self.origin: View | None = None

    @property
    def value(self) -> Value:
        """The SSA value that the array holds now."""
        if self._block not in active().open_blocks:
            made_at = f", made at {self._value.op.place}," if self._value.op else ""
            raise refusal(
                f"a traced {self.type}{made_at} has escaped the trace, loop or branch that made it",
                "Return it from that function instead of keeping it in an outer variable.",
            )
        return self._value if self._writes_seen == self._memory.writes else self._reread()

    def _reread(self) -> Value:
        stale, source = [], self
        while source._writes_seen != self._memory.writes:
            if source.origin is None:
                raise refusal(
                    f"this {self.type} and an array that was written to are reshapes of one another, and whether "
                    "NumPy would change both depends on their order in memory",
                    "Call .copy() on the reshaped array, or reshape again after the write.",
                )
            stale.append((source, source.origin.read))
            source = source.origin.base
        value = source._value
        for view, read in reversed(stale):
            value = read(value)
            if view._block is active().block:
                view._value, view._writes_seen = value, self._memory.writes
        return value

    def overwrite(self, value: Value) -> None:
        """Write `value`, of this array's type, in place: through to the arrays that this one is a view of."""
        updates, target = [(self, value)], self
        while target.origin:
            if target.origin.write is None:
                raise refusal(f"this {self.type} is a read-only view", "Write to a .copy() of it.")
            value = target.origin.write(target.origin.base.value, value)
            target = target.origin.base
            updates.append((target, value))
        if target._block is not active().block:
            raise refusal(
                f"a loop or branch writes in place to a {self.type} from outside it",
                "Pass the array in as a carry or operand and return it, or write to a .copy().",
            )
        self._memory.writes += 1
        for array, new in updates:
            array._value, array._writes_seen = new, self._memory.writes

    def derive(
        self, read: Callable[[Value], Value], write: Callable[[Value, Value], Value] | None, key: object = None
    ) -> Tracer:
        """A view, which follows writes to this array and passes its own on."""
        view = self.possible_alias(read(self.value))
        view.origin = View(self, read, write, key)
        return view

    def possible_alias(self, value: Value) -> Tracer:
        """An array that NumPy may or may not make a view. After a write to one of the two, the other is refused."""
        alias = Tracer(value)
        alias._memory, alias._writes_seen = self._memory, self._memory.writes
        return alias

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return call_reporting(ufunc, LOWERINGS[np.ufunc].function, (ufunc, method, *inputs), kwargs)

    def __array_function__(self, function: object, types: object, args: Sequence[Any], kw: Mapping[str, Any]) -> Any:
        lowering, aliases = find_lowering(function)
        result = call_reporting(function, lowering, args, {k: v for k, v in kw.items() if k != "out"})
        if kw.get("out") is not None:
            return write_out(kw["out"], result)
        return result if aliases else _unshared(result)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return self.type.rank

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def nbytes(self) -> int:
        return self.type.nbytes

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"Tracer({self.type})"

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            error = unsupported(f"ndarray.{name}")
            raise _MissingAttribute(error.problem, error.remedy, error.place)
        raise AttributeError(f"a traced array has no attribute {name!r}")

    def copy(self, order: str = "C") -> Tracer:
        return Tracer(self.value, self.weak)

    def __copy__(self, memo: object = None) -> Tracer:
        return self.copy()

    __deepcopy__ = __copy__

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return self.__array_function__(np.astype, (), (self, dtype), {"copy": copy})

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        return _method(np.reshape)(self, shape[0] if len(shape) == 1 else shape, order)

    def transpose(self, *axes: Any) -> Any:
        return _method(np.transpose)(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> Any:
        return self.ravel(order).copy()

    def conjugate(self) -> Any:
        return np.conjugate(self) if self.dtype.kind == "c" else self

    conj = conjugate

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = _method(np.sort)(self, *args, **kwargs)

    def __round__(self, ndigits: int | None = None) -> Any:
        """Python rounds its own numbers to digits exactly, which np.round does not."""
        if self.ndim or self.dtype.kind in "bc" or (self.weak and ndigits):
            raise refusal(f"round() of this traced {self.type} is not supported", "Use np.round.")
        result = self.round(ndigits or 0)
        result = result.astype(np.int64) if ndigits is None and self.dtype != np.uint64 else result
        result.weak = self.weak or ndigits is None
        return result

    def __pow__(self, exponent: Any) -> Any:
        if type(exponent) is int and exponent == 2 and self.ndim:
            return np.square(self)
        return self._power(exponent)

    __add__, __radd__, __iadd__ = _arithmetic(np.add)
    __sub__, __rsub__, __isub__ = _arithmetic(np.subtract)
    __mul__, __rmul__, __imul__ = _arithmetic(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(np.floor_divide)
    __mod__, __rmod__, __imod__ = _arithmetic(np.remainder)
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic(np.matmul)
    __and__, __rand__, __iand__ = _arithmetic(np.bitwise_and)
    __or__, __ror__, __ior__ = _arithmetic(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _arithmetic(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _arithmetic(np.right_shift)
    _power, __rpow__, __ipow__ = _arithmetic(np.power)
    __divmod__, __rdivmod__ = _operator(np.divmod), _operator(np.divmod, reflected=True)
    __neg__, __pos__, __abs__, __invert__ = map(_operator, (np.negative, np.positive, np.absolute, np.invert))
    __lt__, __le__, __gt__, __ge__ = map(_operator, (np.less, np.less_equal, np.greater, np.greater_equal))
    __eq__, __ne__ = map(_operator, (np.equal, np.not_equal))
    __hash__ = None  # type: ignore[assignment]

    __getitem__, __setitem__ = _method(operator.getitem), _method(operator.setitem)
    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))
    real, imag = property(_method(np.real)), property(_method(np.imag))
    view = _method(np.ndarray.view)
    all, any, argmax, argmin = _method(np.all), _method(np.any), _method(np.argmax), _method(np.argmin)
    sum, prod, max, min = _method(np.sum), _method(np.prod), _method(np.max), _method(np.min)
    mean, var, std, trace = _method(np.mean), _method(np.var), _method(np.std), _method(np.trace)
    cumsum, cumprod, clip, round = _method(np.cumsum), _method(np.cumprod), _method(np.clip), _method(np.round)
    ravel, squeeze, swapaxes = _method(np.ravel), _method(np.squeeze), _method(np.swapaxes)
    take, repeat, diagonal, dot = _method(np.take), _method(np.repeat), _method(np.diagonal), _method(np.dot)
    argsort, searchsorted, nonzero = _method(np.argsort), _method(np.searchsorted), _method(np.nonzero)

    __bool__ = _no_data("`if`, `while` or bool()", "Use np.where, dt.cond or dt.while_loop.")
    __int__ = __trunc__ = __float__ = __complex__ = item = tolist = _no_data(
        "making a Python number", "Keep it as an array, and use NumPy's functions on it rather than math's."
    )
    __index__ = _no_data(
        "a size, a range or an index into a list",
        "Fix sizes before tracing (functools.partial), loop with dt.fori_loop, and index traced arrays only.",
    )
    __array__ = _no_data(
        "making, indexing or filling a plain array",
        "Make that array a traced one with like=x, as in np.zeros(shape, like=x) or np.asarray(table, like=x); "
        "join traced values with np.stack.",
    )


def write_out(out: Any, result: Tracer) -> Tracer:
    """Honour a function's `out` argument."""
    if not isinstance(out, Tracer):
        raise refusal(
            "a traced value is written in place to a plain array",
            "Write `a = a + x`, or make the array a traced one: np.zeros(shape, dtype, like=x).",
        )
    if not np.can_cast(result.dtype, out.dtype, "same_kind") or result.ndim > out.ndim:
        raise refusal(f"a {result.type} cannot be written in place to a {out.type}", "Assign it to a name instead.")
    out[...] = result
    return out


def _unshared(result: Any) -> Any:
    if isinstance(result, Tracer):
        return Tracer(result.value)
    if isinstance(result, tuple | list):
        items = map(_unshared, result)
        return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)
    return result
