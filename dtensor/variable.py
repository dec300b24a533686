"""Variables: tensors that programs read and write in place, and that keep their shards between runs."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from dtensor.frontends.numpy import Trace, Tracer, active, as_value, current, emit, lift, refusal, staged
from dtensor.frontends.numpy.operands import broadcast, specimen
from dtensor.frontends.numpy.tracer import is_weak
from dtensor.ir.ops import Block, Value, new_value
from dtensor.sharded import ShardedArray
from expanders.core.emitter import Operand
from expanders.resources import Status, unreadable
from layouts import Array, DTensorError, Layout, ResourceType, Shape, TensorType
from layouts.types import as_ndarray, kind_of


class Variable(Operand):
    """A tensor that lasts from run to run. With no `layout`, it takes that of the first value assigned to it.

    Pass it to `dt.trace` and to `run`, or use it from traced code as an outer variable. One that is made inside
    traced code is new in every run.
    """

    __slots__ = ("_handle", "contents", "layout", "name", "status")

    def __init__(
        self, shape: Shape, dtype: DTypeLike = "float32", layout: Layout | None = None, name: str = ""
    ) -> None:
        self.type, self.name = TensorType(shape, dtype), name
        if not self.type.is_static:
            raise refusal(f"a variable cannot be {self.type}", "Give every size.")
        if layout is not None and (
            not isinstance(layout, Layout) or layout.rank != self.rank or layout.open or layout.partial
        ):
            raise refusal(
                f"{layout} is not a layout for a variable of {self.type}",
                f"Give a dt.Layout with {self.rank} entries, none of them open, and no partial axes.",
            )
        self.layout = layout
        self.status = Status.UNINITIALISED
        self.contents: ShardedArray | Array | None = None  # whole until a program has run on it
        self._handle: tuple[Value, Block] | None = None  # in traced code: its handle, and where that is visible
        if trace := current():
            handle = trace.op(
                "var_handle", shape=self.shape, dtype=self.dtype, name=name or f"var_handle_{trace.next_id}"
            )
            self._handle = trace.relayout(handle, layout) if layout else handle, trace.block

    @staticmethod
    def of(value: Any, layout: Layout | None = None, name: str = "") -> Variable:
        """A variable that holds a copy of an array, a sharded array or a traced value."""
        if not isinstance(value, Tracer | ShardedArray):
            value = as_ndarray(value)
        variable = Variable(value.shape, value.dtype, layout, name)
        variable.assign(value) if current() else variable.load(value)
        return variable

    @staticmethod
    def behind(handle: Value) -> Variable:
        """The variable that a handle stands for in the current trace."""
        variable = object.__new__(Variable)
        variable.type, variable.name = TensorType(handle.shape, handle.dtype), handle.name
        variable.layout, variable.status, variable.contents = None, Status.UNINITIALISED, None
        variable._handle = handle, active().block
        return variable

    def __dtensor_trace__(self, trace: Trace, name: str) -> Variable:
        if self._handle:
            raise _escaped(self)
        handle = trace.input(name, ResourceType(self.shape, self.dtype))
        if self.layout:
            trace.annotations[name] = self.layout
        earlier = trace.variables.setdefault(self, [])
        trace.same_layout += [(earlier[0].name, name)] if earlier else []
        earlier.append(handle)
        stand_in = Variable.behind(handle)
        stand_in.layout, stand_in._handle = self.layout, (handle, trace.body)
        return stand_in

    @property
    def handle(self) -> Value:
        """Its handle in the current trace. An outer variable becomes an input that the graph holds."""
        trace = current()
        if trace is None:
            raise refusal(
                f"the variable {self} is assigned outside any cluster",
                "Assign in a function given to dt.trace, or set it from here with .load(array).",
            )
        if self._handle:
            if self._handle[1] not in trace.open_blocks:
                raise _escaped(self)
            return self._handle[0]
        if not any(x.name in trace.bound for x in trace.variables.get(self, ())):
            name = self.name if self.name and self.name not in trace.names else f"variable{len(trace.body.args)}"
            self.__dtensor_trace__(trace, name)
            trace.bound[name] = self
        held = trace.variables[self][-1]
        return trace.label(held, held.name)  # a loop forgets the names in its body when it traces that again

    def read(self) -> Any:
        return emit("read_variable", self.handle) if current() else self.numpy()

    def is_initialized(self) -> Any:
        return emit("var_is_initialized", self.handle) if current() else self.status is Status.INITIALISED

    def destroy(self) -> None:
        """Free the contents. The variable keeps its layout, and a later assignment revives it."""
        if current():
            emit("destroy_resource", self.handle)
        else:
            self.contents, self.status = None, Status.DESTROYED

    def assign(self, value: Any) -> None:
        self._write("assign_variable", value)

    def assign_add(self, value: Any) -> None:
        self._write("assign_add", value)

    def assign_sub(self, value: Any) -> None:
        self._write("assign_sub", value)

    def gather(self, indices: Any, axis: int = 0) -> Any:
        """As `np.take(contents, indices, axis)`. An index that is out of range is clamped."""
        if not current():
            return staged(np.take)(self.numpy(), np.asarray(indices), axis)
        axis = self._axis(axis)
        return emit("resource_gather", self.handle, self._positions(indices, axis), axis=axis)

    def scatter(self, indices: Any, updates: Any, mode: str = "update", axis: int = 0) -> None:
        """Combine `updates` into the slices at `indices`, by "update", "add", "sub", "mul", "min" or "max".

        An index that is out of range is skipped.
        """
        handle, axis = self.handle, self._axis(axis)
        positions, given = self._positions(indices, axis), self._operand(updates)
        shape = (*self.shape[:axis], *positions.shape, *self.shape[axis + 1 :])
        emit(
            "resource_scatter",
            handle,
            positions,
            given if given.rank else broadcast(given, shape),
            axis=axis,
            mode=mode,
        )

    def _write(self, kind: str, value: Any) -> None:
        handle, given, trace = self.handle, self._operand(value), active()
        # np.zeros_like(w) is a constant, which has no layout, but a variable that starts as one should lie as w does.
        if self.layout is None and (like := trace.prototypes.get(given)) and like.shape == given.shape:
            given = trace.op("relayout_like", given, like)
        emit(kind, handle, given)

    def _operand(self, value: Any) -> Value:
        """Only a Python number takes the variable's dtype."""
        fits = is_weak(value) and np.result_type(specimen(value), np.ones(1, self.dtype)) == self.dtype
        return as_value(value, self.dtype if fits or (is_weak(value) and kind_of(self.dtype) == "c") else None)

    def _axis(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank:
            raise refusal(f"the variable {self} has no axis {axis}", f"Give one below {self.rank}.")
        return axis % self.rank

    def _positions(self, indices: Any, axis: int) -> Value:
        """Negative indices count from the end."""
        given = lift(indices)
        if kind_of(given.dtype) != "i":
            return as_value(given)
        wide = lift(given, np.promote_types(given.dtype, np.min_scalar_type(-self.shape[axis] - 1)))
        return as_value(np.where(wide < 0, wide + self.shape[axis], wide))

    def load(self, value: Any) -> None:
        """Set the contents from outside a trace. A sharded array stays on its engine, and lends its layout."""
        from dtensor.backends.arguments import as_array, require_type

        self._require_untraced("load", "assign")
        target = new_value(self.type, None, self.name or "of the variable")
        if isinstance(value, ShardedArray):
            require_type(value, target.name, self.type)
            layout = self.layout or value.layout.reduced()
            self.contents, self.layout = value.to(layout), layout
        else:
            self.contents = np.array(as_array(value, target))
        self.status = Status.INITIALISED

    def numpy(self) -> Array:
        """Gather the contents into a new array."""
        self._require_untraced("numpy", "read")
        if self.contents is None:
            raise unreadable(str(self), self.status)
        return self.contents.numpy() if isinstance(self.contents, ShardedArray) else np.array(self.contents)

    def _require_untraced(self, method: str, instead: str) -> None:
        if current():
            raise refusal(
                f"traced code cannot use the variable {self} as an array, or call .{method}()", f"Call .{instead}()."
            )
        if self._handle:
            raise _escaped(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def _refuse_operator(self, *_: Any) -> NoReturn:
        raise refusal(f"the variable {self} is not an array", "Call .read() for its value, and .assign() to change it.")

    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = __neg__ = _refuse_operator
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __getitem__ = __setitem__ = _refuse_operator

    def __copy__(self) -> Variable:
        """A variable is a reference, so its shallow copy is itself; `copy.deepcopy` gives an independent one."""
        return self

    def __deepcopy__(self, memo: object = None) -> Variable:
        self._require_untraced("__deepcopy__", "read")
        twin = Variable(self.shape, self.dtype, self.layout, self.name)
        twin.contents, twin.status = self.contents, self.status  # contents are replaced, never written to
        return twin

    def __str__(self) -> str:
        return self.name or f"of {self.type}"

    def __repr__(self) -> str:
        place = f" in {self.layout} on {self.layout.mesh}" if self.layout else ""
        return f"<Variable {f'{self.name}: ' * bool(self.name)}{self.type}{place}, {self.status.name.lower()}>"


def _escaped(variable: Variable) -> DTensorError:
    return refusal(
        f"the variable {variable} has escaped the trace, loop or branch that made it",
        "Make it outside, and pass it in.",
    )
