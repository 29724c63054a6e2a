"""Two types for Numba, tiles and pointers, and the means to give them operations.

A tile is a few rows and columns of vectors, held in registers. Operations broadcast as NumPy's do: a column times a
row is a whole tile, and a number stands for a vector of it. A pointer is an address, with a stride if it has rows.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

from llama_ops.cpu_kernels import isa

ISA = isa.chosen() or isa.INSTRUCTION_SETS[-1]
LANES, ROWS, PANEL = ISA.lanes, ISA.rows, ISA.panel

# For annotations: only Numba knows their values.
type Tile = Any
type Pointer = Any
type Rows = Any

I1, I8, I16, I32, I64, F32 = *map(ir.IntType, (1, 8, 16, 32, 64)), ir.FloatType()
ELEMENTS = {
    "float32": F32,
    "float16": ir.HalfType(),
    "bfloat16": I16,
    "int8": I8,
    "uint8": I8,
    "int32": I32,
    "int64": I64,
}


def inlined(function: Callable[..., Any]) -> Any:
    """A kernel, or a part of one. All its parts become one function, which never calls Python."""
    settings = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(function, error_model="numpy", **settings)  # type: ignore[call-overload]


class TileType(types.Type):
    def __init__(self, element: ir.Type, rows: int = 1, columns: int = 1) -> None:
        self.element, self.rows, self.columns = element, rows, columns
        self.vector = ir.VectorType(element, LANES)
        self.llvm = ir.ArrayType(self.vector, rows * columns)
        super().__init__(f"tile({element}, {rows}, {columns})")

    def build(self, builder: ir.IRBuilder, vector_at: Callable[[int, int], ir.Value]) -> ir.Value:
        vectors = [vector_at(*place) for place in product(range(self.rows), range(self.columns))]
        return cgutils.pack_array(builder, vectors)

    def at(self, builder: ir.IRBuilder, tile: ir.Value, row: int, column: int) -> ir.Value:
        return builder.extract_value(tile, row % self.rows * self.columns + column % self.columns)


class PointerType(types.Type):
    def __init__(self, dtype: str, has_rows: bool = False) -> None:
        self.stored, self.has_rows, self.element = dtype, has_rows, ELEMENTS[dtype]
        self.is_float = "float" in dtype
        self.llvm = ir.ArrayType(I64, 1 + has_rows)  # the address, and the bytes from one row to the next
        super().__init__(f"pointer({dtype}, {has_rows})")

    def at(self, builder: ir.IRBuilder, pointer: ir.Value, row: Any = 0, column: Any = 0) -> ir.Value:
        """The address of an element, as an LLVM pointer."""
        row, column = (I64(index) if isinstance(index, int) else index for index in (row, column))
        start = builder.inttoptr(builder.extract_value(pointer, 0), I8.as_pointer())
        if self.has_rows:
            start = builder.gep(start, [builder.mul(row, builder.extract_value(pointer, 1))])
        return builder.gep(builder.bitcast(start, self.element.as_pointer()), [column])


@register_model(TileType)
@register_model(PointerType)
class _InRegisters(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: TileType | PointerType) -> None:
        super().__init__(manager, kind, kind.llvm)


def operation(result: Callable[..., Any], *spellings: Any, on: Sequence[tuple[Any, ...]] = ()) -> Callable[..., Any]:
    """Define an operation by the code that it emits: `emit(builder, result type, argument types, *arguments)`.

    `result` takes the arguments' types. The operation is a function, or else the operators in `spellings` wherever
    their operands are of the classes in a row of `on`.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def lowered(context: Any, builder: ir.IRBuilder, call: Any, values: Any) -> ir.Value:
            value = emit(builder, call.return_type, call.args, *values)
            return context.get_dummy_value() if call.return_type == types.void else value

        class Typing(AbstractTemplate):
            key, prefer_literal = emit, True

            def generic(self, kinds: Any, _: Any) -> Any:
                if not on or any(len(kinds) == len(row) and all(map(isinstance, kinds, row)) for row in on):
                    return signature(result(*kinds), *kinds)

        for spelling, classes in product(spellings, on):
            lower_builtin(spelling, *classes)(lowered)
        for spelling in spellings:
            infer_global(spelling)(Typing)
        if not spellings:
            infer_global(emit, types.Function(Typing))
            lower_builtin(emit, types.VarArg(types.Any))(lowered)
        return emit

    return define


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """One of LLVM's intrinsic functions."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def converted(builder: ir.IRBuilder, value: ir.Value, element: ir.Type) -> ir.Value:
    """A number, or a vector of them, in another type. Integers count as signed."""
    is_vector = isinstance(value.type, ir.VectorType)
    old, new = (value.type.element, ir.VectorType(element, LANES)) if is_vector else (value.type, element)
    if old == element:
        return value
    if isinstance(old, ir.IntType):
        if not isinstance(element, ir.IntType):
            return builder.sitofp(value, new)
        return (builder.sext if old.width < element.width else builder.trunc)(value, new)
    floats = [ir.HalfType(), F32, ir.DoubleType()]
    return (builder.fpext if floats.index(old) < floats.index(element) else builder.fptrunc)(value, new)
