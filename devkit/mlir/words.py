"""Holding any value of numba-cuda as one vector of integers, with a lane for each of its leaves.

A struct would be simpler, but CUDA 13.0's linker loops forever where two branches join with one.
"""

from collections.abc import Iterator

from llvmlite import ir

from typing_ext.codegen.softfloat import I32

_BITS = {ir.HalfType: 16, ir.FloatType: 32, ir.DoubleType: 64}


def _members(llvm_type: ir.Type) -> list[ir.Type] | None:
    """Return the types of a struct's, an array's or a vector's members, or None for a leaf."""
    is_leaf = not isinstance(llvm_type, (ir.BaseStructType, ir.ArrayType, ir.VectorType))
    return None if is_leaf else list(llvm_type.elements)


def leaves_of(llvm_type: ir.Type) -> list[ir.IntType]:
    """Return an integer type of the same width for each leaf."""
    if (members := _members(llvm_type)) is not None:
        return [leaf for member in members for leaf in leaves_of(member)]
    is_integer = isinstance(llvm_type, ir.IntType)
    return [llvm_type if is_integer else ir.IntType(_BITS.get(type(llvm_type), 64))]


def held_layout(llvm_type: ir.Type) -> ir.VectorType:
    """Return the vector type that holds a value of `llvm_type`.

    Its length is a power of two. LLVM would store a vector of three lanes whole, in accesses that
    are wider than the value's alignment.
    """
    leaves = leaves_of(llvm_type)
    count = 1 << max(len(leaves) - 1, 0).bit_length()
    return ir.VectorType(ir.IntType(max([8, *(leaf.width for leaf in leaves)])), count)


def _split(builder: ir.IRBuilder, value: ir.Value) -> Iterator[ir.Value]:
    if (members := _members(value.type)) is None:
        convert = builder.ptrtoint if value.type.is_pointer else builder.bitcast
        yield convert(value, leaves_of(value.type)[0])
    elif isinstance(value.type, ir.VectorType):
        for place in range(len(members)):
            yield from _split(builder, builder.extract_element(value, I32(place)))
    else:
        for place in range(len(members)):
            yield from _split(builder, builder.extract_value(value, place))


def _joined(builder: ir.IRBuilder, llvm_type: ir.Type, lanes: Iterator[ir.Value]) -> ir.Value:
    if (members := _members(llvm_type)) is None:
        convert = builder.inttoptr if llvm_type.is_pointer else builder.bitcast
        return convert(builder.trunc(next(lanes), leaves_of(llvm_type)[0]), llvm_type)
    value = llvm_type(ir.Undefined)
    for place, member in enumerate(members):
        if isinstance(llvm_type, ir.VectorType):
            value = builder.insert_element(value, _joined(builder, member, lanes), I32(place))
        else:
            value = builder.insert_value(value, _joined(builder, member, lanes), place)
    return value


def store(builder: ir.IRBuilder, value: ir.Value, address: ir.Value) -> None:
    """Store a value's vector at `address`."""
    words = held_layout(value.type)(None)
    for place, leaf in enumerate(_split(builder, value)):
        words = builder.insert_element(words, builder.zext(leaf, words.type.element), I32(place))
    builder.store(words, builder.bitcast(address, words.type.as_pointer()))


def loaded(builder: ir.IRBuilder, llvm_type: ir.Type, address: ir.Value) -> ir.Value:
    """Return the value of that type whose vector lies at `address`."""
    words = builder.load(builder.bitcast(address, held_layout(llvm_type).as_pointer()))
    return _joined(builder, llvm_type, _split(builder, words))
