"""Fixed-width vectors for Numba, so that kernels can be written in Python and still use SIMD.

LLVM splits a vector to fit the CPU's registers. A scalar operand fills every lane. Positions count
elements from the start of a contiguous array, whatever its shape, and are not checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types

from meanbit.core.kernels._internals import AbstractTemplate, get_or_insert_function, infer_global
from meanbit.core.kernels.lookup import choose_variant, emit_lookup, pick_lanes

_I32 = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element}x{lanes}")


@extending.register_model(Vector)
class _Model(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Vector) -> None:
        element = manager.lookup(kind.element).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


def _operation(
    result: Callable[..., Any], symbol: Any = None
) -> Callable[[Callable[..., Any]], Any]:
    """Turn a function that emits IR into one that kernels call, by its name or by `symbol`.

    `result` gives its type from the types of its arguments.
    """

    def register(emit: Callable[..., Any]) -> Any:
        name = symbol or emit

        def resolve(*kinds: Any) -> Any:
            try:
                return result(*kinds)
            except AttributeError:  # Not our types, or a constant that is not yet a literal.
                return None

        class Template(AbstractTemplate):  # type: ignore[misc]
            key, prefer_literal = name, True

            def generic(self, kinds: Any, _: Any) -> Any:
                returned = resolve(*kinds)
                return None if returned is None else returned(*kinds)

        infer_global(name, types.Function(Template))
        first = Vector if symbol else types.Any
        extending.lower_builtin(name, first, types.VarArg(types.Any))(emit)
        return emit

    return register


def _pointer(context: Any, builder: Any, signature: Any, values: Any, to: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    position = context.cast(builder, values[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [position]), to.as_pointer())


def _fill(context: Any, builder: Any, value: Any, kind: Any, to: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    scalar = context.cast(builder, value, kind, to.element)
    one = builder.insert_element(context.get_value_type(to)(None), scalar, _I32(0))
    return pick_lanes(builder, one, [0] * to.lanes)


def _operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    pairs = zip(values, signature.args, strict=True)
    return [_fill(context, builder, value, kind, signature.args[0]) for value, kind in pairs]


def _compare(builder: Any, kind: Vector, relation: str, left: Any, right: Any) -> Any:
    if isinstance(kind.element, types.Float):
        return builder.fcmp_ordered(relation, left, right)
    compare = builder.icmp_signed if kind.element.signed else builder.icmp_unsigned
    return compare(relation, left, right)


def _same(first: Any, *_: Any) -> Any:
    return first if isinstance(first, Vector) else None


def _arithmetic(name: Any, whole: str, real: str = "") -> None:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = _operands(context, builder, signature, values)
        if isinstance(signature.args[0].element, types.Float):
            return getattr(builder, real)(*operands, flags=["contract"])
        return getattr(builder, whole)(*operands)

    _operation(_same, name)(emit)


_arithmetic(operator.add, "add", "fadd")
_arithmetic(operator.sub, "sub", "fsub")
_arithmetic(operator.mul, "mul", "fmul")
_arithmetic(operator.and_, "and_")
_arithmetic(operator.or_, "or_")
_arithmetic(operator.xor, "xor")
_arithmetic(operator.lshift, "shl")
_arithmetic(operator.rshift, "lshr")


@_operation(lambda array, at, lanes: Vector(array.dtype, lanes.literal_value))
def load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """load(array, position, lanes)"""
    kind = context.get_value_type(signature.return_type)
    return builder.load(_pointer(context, builder, signature, values, kind), align=1)


@_operation(lambda array, at, vector: types.void)
def store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """store(array, position, vector)"""
    where = _pointer(context, builder, signature, values, values[2].type)
    builder.store(values[2], where, align=1)
    return context.get_dummy_value()


@_operation(lambda array, at: types.void)
def prefetch(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """prefetch(array, position): harmless at any position."""
    where = _pointer(context, builder, signature, values, ir.IntType(8))
    kind = ir.FunctionType(ir.VoidType(), [where.type, _I32, _I32, _I32])
    function = get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [where, _I32(0), _I32(3), _I32(1)])
    return context.get_dummy_value()


@_operation(lambda value, dtype, lanes: Vector(dtype.instance_type, lanes.literal_value))
def splat(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """splat(value, dtype, lanes)"""
    return _fill(context, builder, values[0], signature.args[0], signature.return_type)


@_operation(lambda vector, dtype: Vector(dtype.instance_type, vector.lanes))
def convert(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """convert(vector, dtype): the same values. Floats round toward zero."""
    source, target = signature.args[0].element, signature.return_type.element
    if isinstance(source, types.Float):
        cast = builder.fptosi
    elif isinstance(target, types.Float):
        cast = builder.sitofp if source.signed else builder.uitofp
    elif target.bitwidth < source.bitwidth:
        cast = builder.trunc
    else:
        cast = builder.sext if source.signed else builder.zext
    return cast(values[0], context.get_value_type(signature.return_type))


def _reinterpreted(vector: Any, dtype: Any) -> Vector:
    element = dtype.instance_type
    return Vector(element, vector.lanes * vector.element.bitwidth // element.bitwidth)


@_operation(_reinterpreted)
def reinterpret(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """reinterpret(vector, dtype): the same bits."""
    return builder.bitcast(values[0], context.get_value_type(signature.return_type))


@_operation(_same)
def minimum(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """minimum(vector, other)"""
    left, right = _operands(context, builder, signature, values)
    return builder.select(_compare(builder, signature.args[0], "<", left, right), left, right)


@_operation(lambda vector, other: types.uint64)
def above(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """above(vector, other): a bit for each lane in which `vector` is greater."""
    kind = signature.args[0]
    flags = _compare(builder, kind, ">", *_operands(context, builder, signature, values))
    return builder.zext(builder.bitcast(flags, ir.IntType(kind.lanes)), ir.IntType(64))


def _fold(builder: Any, vector: Any, join: Callable[[Any, Any], Any]) -> Any:
    while (lanes := vector.type.count) > 1:
        halves = range(lanes // 2), range(lanes // 2, lanes)
        vector = join(*(pick_lanes(builder, vector, part) for part in halves))
    return builder.extract_element(vector, _I32(0))


@_operation(lambda vector: vector.element)
def total(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """total(floats): the sum of the lanes."""
    return _fold(builder, values[0], builder.fadd)


@_operation(lambda vector: vector.element)
def least(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """least(floats): the smallest lane."""
    return _fold(
        builder, values[0], lambda a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b)
    )


@_operation(lambda mask: types.int64)
def first_bit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """first_bit(mask): the lowest set bit's number, or 64."""
    return builder.cttz(values[0], ir.IntType(1)(0))


@_operation(lambda left, right: Vector(types.int32, left.lanes // 2))
def pair_products(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """pair_products(a, b): a[2i] * b[2i] + a[2i + 1] * b[2i + 1], from int16 to int32."""
    lanes = signature.args[0].lanes
    products = builder.mul(*(builder.sext(value, ir.VectorType(_I32, lanes)) for value in values))
    return builder.add(*(pick_lanes(builder, products, range(at, lanes, 2)) for at in (0, 1)))


@_operation(lambda table, codes: codes)
def lookup(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """lookup(table, codes): table[code & 15] for 16 table bytes and 64 code bytes."""
    triple, _, features = context.codegen().magic_tuple()
    return emit_lookup(builder, choose_variant(triple, features), *values)


@_operation(_same)
def fill_from(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """fill_from(vector, value, lane): `value` in that lane and all later ones."""
    kind = signature.args[0]
    bits = builder.shl(ir.IntType(64)(-1), values[2])
    flags = ir.VectorType(ir.IntType(1), kind.lanes)
    later = builder.bitcast(builder.trunc(bits, ir.IntType(kind.lanes)), flags)
    return builder.select(
        later, _fill(context, builder, values[1], signature.args[1], kind), values[0]
    )


@_operation(lambda mask: types.int64)
def count_bits(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """count_bits(mask)"""
    return builder.ctpop(values[0])
