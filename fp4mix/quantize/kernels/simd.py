"""A numba type for 16 numbers that are computed together.

Left to itself, LLVM does not vectorise across blocks of 16 weights. These vectors are plain LLVM ones, which
it maps to AVX-512, AVX2 or NEON. Nothing is reordered, so every CPU gives the same bytes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import extending, types
from numba.extending import models, overload, register_model

WIDTH = 16
_INT = ir.IntType(32)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, release the GIL, and keep the machine code for the next process."""
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:
        # Neither the package's folder nor the user's cache folder can be written.
        return numba.njit(function, nogil=True, error_model="numpy")


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a kernel. Vectors stay in registers only if no call is left."""
    # numba's annotations leave out the last option.
    options: dict[str, Any] = {"error_model": "numpy", "forceinline": True, "no_cpython_wrapper": True}
    return numba.njit(function, **options)


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """numba's, without its annotation, which has callers pass the definition's first argument too."""
    return extending.intrinsic(definition)


class Lanes(types.Type):
    def __init__(self, element: types.Type) -> None:
        self.element = element
        super().__init__(name=f"Lanes({element})")


FLOATS = Lanes(types.float32)
INTS = Lanes(types.int32)


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.element).get_value_type(), WIDTH))


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(order)), order))


def _as_lanes(context: Any, builder: Any, value: Any, kind: types.Type, wanted: Lanes) -> Any:
    if kind == wanted:
        return value
    empty = ir.Constant(context.get_value_type(wanted), ir.Undefined)
    single = builder.insert_element(empty, context.cast(builder, value, kind, wanted.element), _INT(0))
    return _shuffle(builder, single, single, [0] * WIDTH)


def _binary(on_floats: Any, on_ints: Any, result: Lanes | None = None) -> Any:
    """An operation on two vectors, or on a vector and a number."""

    @intrinsic
    def operation(_: Any, left: Any, right: Any) -> Any:
        kind = left if isinstance(left, Lanes) else right

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pairs = zip(values, signature.args, strict=True)
            operands = [_as_lanes(context, builder, value, given, kind) for value, given in pairs]
            return (on_floats if kind == FLOATS else on_ints)(builder, *operands)

        return (result or kind)(left, right), generate

    return operation


def _define(symbol: Any, on_floats: Any, on_ints: Any) -> None:
    operation = _binary(on_floats, on_ints)

    def implementation(left: Any, right: Any) -> Any:
        return operation(left, right)

    @overload(symbol, jit_options={"forceinline": True})
    def _(left: Any, right: Any) -> Any:
        return implementation if isinstance(left, Lanes) or isinstance(right, Lanes) else None


_define(operator.add, ir.IRBuilder.fadd, ir.IRBuilder.add)
_define(operator.sub, ir.IRBuilder.fsub, ir.IRBuilder.sub)
_define(operator.mul, ir.IRBuilder.fmul, ir.IRBuilder.mul)
_define(operator.truediv, ir.IRBuilder.fdiv, None)
_define(operator.and_, None, ir.IRBuilder.and_)
_define(operator.or_, None, ir.IRBuilder.or_)
_define(operator.lshift, None, ir.IRBuilder.shl)
_define(operator.rshift, None, ir.IRBuilder.lshr)


def _pick(comparison: str) -> Any:
    return _binary(
        lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), a, b),
        lambda builder, a, b: builder.select(builder.icmp_signed(comparison, a, b), a, b),
    )


minimum = _pick("<")
maximum = _pick(">")


@intrinsic
def if_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """`then` where `left < right`, else `otherwise`. Two numbers to choose from give integers."""
    kind = next((given for given in (then, otherwise) if isinstance(given, Lanes)), INTS)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        triples = zip(values, signature.args, (FLOATS, FLOATS, kind, kind), strict=True)
        a, b, yes, no = (_as_lanes(context, builder, *triple) for triple in triples)
        return builder.select(builder.fcmp_ordered("<", a, b), yes, no)

    return kind(left, right, then, otherwise), generate


@intrinsic
def scale_and_add(_: Any, lanes: Any, power_of_two: Any, addend: Any) -> Any:
    """`lanes * power_of_two + addend`. The product is exact, so a CPU may fuse the two or not."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        first, second, third = (_as_lanes(context, builder, *pair, FLOATS) for pair in pairs)
        return builder.fadd(builder.fmul(first, second, flags=["contract"]), third, flags=["contract"])

    return FLOATS(FLOATS, power_of_two, addend), generate


def _reinterpret(kind: Lanes) -> Any:
    @intrinsic
    def operation(_: Any, given: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.bitcast(values[0], context.get_value_type(kind))

        return kind(given), generate

    return operation


to_bits = _reinterpret(INTS)
from_bits = _reinterpret(FLOATS)


def _address(context: Any, builder: Any, signature: Any, values: Any, count: int, skip: int = 0) -> Any:
    """A pointer to `count` elements of the contiguous array in the first argument, at the second."""
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    element = context.get_data_type(signature.args[0].dtype)
    start = builder.gep(data, [builder.add(values[1], values[1].type(skip))])
    return builder.bitcast(start, ir.VectorType(element, count).as_pointer())


def _load(context: Any, builder: Any, signature: Any, values: Any, skip: int = 0) -> Any:
    loaded = builder.load(_address(context, builder, signature, values, WIDTH, skip), align=1)
    if signature.args[0].dtype == types.float32:
        return loaded
    wide = builder.zext(loaded, context.get_value_type(INTS))
    return builder.bitcast(builder.shl(wide, wide.type([16] * WIDTH)), context.get_value_type(FLOATS))


@intrinsic
def load(_: Any, array: Any, start: Any) -> Any:
    """16 floats from a contiguous array of F32, or of BF16 seen as uint16."""
    return FLOATS(array, types.intp), _load


def _deal(builder: Any, vectors: list[Any]) -> list[Any]:
    """Hand out the lanes of n vectors to n vectors in turn, like cards."""
    for _ in range(len(vectors).bit_length() - 1):
        vectors = [
            _shuffle(builder, vectors[pair], vectors[pair + 1], list(range(parity, 2 * WIDTH, 2)))
            for parity in (0, 1)
            for pair in range(0, len(vectors), 2)
        ]
    return vectors


@intrinsic
def load_columns(_: Any, array: Any, start: Any) -> Any:
    """A 16 x 16 tile, transposed: a tuple whose k-th vector has the k-th number of each of 16 blocks."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if signature.args[0].dtype == types.float32:
            rows = [_load(context, builder, signature, values, row * WIDTH) for row in range(WIDTH)]
            vectors = _deal(builder, rows)
        else:
            # Two BF16 numbers travel in one lane, which more than halves the shuffles.
            ints, floats = context.get_value_type(INTS), context.get_value_type(FLOATS)
            start = builder.bitcast(_address(context, builder, signature, values, WIDTH), ints.as_pointer())
            rows = [builder.load(builder.gep(start, [_INT(row)]), align=1) for row in range(WIDTH // 2)]
            vectors = [
                builder.bitcast(half, floats)
                for pair in _deal(builder, rows)
                for half in (
                    builder.shl(pair, ints([16] * WIDTH)),
                    builder.and_(pair, ints([-65536] * WIDTH)),
                )
            ]
        return context.make_tuple(builder, signature.return_type, vectors)

    return types.UniTuple(FLOATS, WIDTH)(array, types.intp), generate


@intrinsic
def load_bytes(_: Any, array: Any, start: Any) -> Any:
    """16 integers from a uint8 array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        loaded = builder.load(_address(context, builder, signature, values, WIDTH), align=1)
        return builder.zext(loaded, context.get_value_type(INTS))

    return INTS(array, types.intp), generate


@intrinsic
def load_nibbles(_: Any, array: Any, start: Any) -> Any:
    """16 integers from 8 bytes, low nibble first. Only the low four bits of each count."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        loaded = builder.load(_address(context, builder, signature, values, WIDTH // 2), align=1)
        words = builder.bitcast(loaded, ir.VectorType(_INT, 2))
        spread = _shuffle(builder, words, words, [lane // 8 for lane in range(WIDTH)])
        return builder.lshr(spread, spread.type([4 * (lane % 8) for lane in range(WIDTH)]))

    return INTS(array, types.intp), generate


@intrinsic
def zeros(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.get_value_type(FLOATS)([0.0] * WIDTH)

    return FLOATS(), generate


@intrinsic
def total(_: Any, lanes: Any) -> Any:
    """The sum of the 16 floats."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sums = values[0]
        for distance in (8, 4, 2, 1):
            sums = builder.fadd(
                sums, _shuffle(builder, sums, sums, [lane ^ distance for lane in range(WIDTH)])
            )
        return builder.extract_element(sums, _INT(0))

    return types.float32(FLOATS), generate


@intrinsic
def store(_: Any, array: Any, start: Any, lanes: Any) -> Any:
    """Write 16 floats to a contiguous F32 array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values, WIDTH), align=1)

    return types.void(array, types.intp, FLOATS), generate


@intrinsic
def store_bytes(_: Any, array: Any, start: Any, lanes: Any) -> Any:
    """Write the low byte of each integer to a uint8 array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        narrow = builder.trunc(values[2], ir.VectorType(ir.IntType(8), WIDTH))
        builder.store(narrow, _address(context, builder, signature, values, WIDTH), align=1)

    return types.void(array, types.intp, INTS), generate


@intrinsic
def store_pairs(_: Any, array: Any, start: Any, first: Any, second: Any) -> Any:
    """Write first[0], second[0], first[1], second[1] and so on to an int32 array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        order = [lane + offset for lane in range(WIDTH) for offset in (0, WIDTH)]
        address = _address(context, builder, signature, values, 2 * WIDTH)
        builder.store(_shuffle(builder, values[2], values[3], order), address, align=1)

    return types.void(array, types.intp, INTS, INTS), generate
