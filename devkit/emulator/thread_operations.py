"""The host's bodies for indices, barriers, warp operations, atomics and printing."""

import enum

from llvmlite import ir

from typing_ext.codegen.models import struct_of
from typing_ext.codegen.softfloat import F32, F64, I1, I8, I32, I64, call, resize

from .definitions import Definition, defines
from .fibers import LAUNCH, THREAD, Fault, State, field

VOID = ir.VoidType()
REFUSALS: list[str] = []  # A fault of the kind REFUSED names its message by its place here.
_VALUE_AND_PREDICATE = ir.LiteralStructType([I32, I1])


class Barrier(enum.IntEnum):
    """A plain `syncthreads`, its reductions, a grid's barrier, and the two of a named barrier."""

    PLAIN, POPC, AND, OR, GRID, SYNC, ARRIVE = range(7)


def wait(builder: ir.IRBuilder, state: State, *operands: ir.Value) -> ir.Value:
    """Stop the thread in `state`, and return its result. The operands are its mask, a, b and c."""
    words = [resize(builder, operand, I64, signed=False) for operand in operands]
    return call(builder, "emu.wait", I64, I64(int(state)), *words, *[I64(0)] * (4 - len(words)))


def _wait_for_pair(builder: ir.IRBuilder, state: State, *operands: ir.Value) -> ir.Value:
    result = wait(builder, state, *operands)
    predicate = builder.trunc(builder.lshr(result, I64(32)), I1)
    return struct_of(builder, [builder.trunc(result, I32), predicate])


def _own(builder: ir.IRBuilder, name: str) -> ir.Value:
    return builder.trunc(call(builder, "emu.get", I64, I64(field(THREAD, name))), I32)


def _of_launch(name: str) -> Definition:
    place = I64(field(LAUNCH, name))
    return Definition(I32, [], lambda b: b.trunc(call(b, "emu.launch_field", I64, place), I32))


@defines(r"nvvm\.read\.ptx\.sreg\.(tid|ntid|ctaid|nctaid)\.([xyz])")
def _index(register: str, axis: str) -> Definition:
    if register == "tid":
        return Definition(I32, [], lambda builder: _own(builder, axis))
    return _of_launch(
        {"ntid": "threads", "ctaid": "block", "nctaid": "blocks"}[register] + f"_{axis}"
    )


@defines(r"nvvm\.read\.ptx\.sreg\.(warpsize|laneid)")
def _warp_register(name: str) -> Definition:
    return Definition(I32, [], lambda b: I32(32) if name == "warpsize" else _own(b, "lane"))


@defines(r"ptx\.mov\.u32 \$0, %(dynamic_smem_size|lanemask_lt); :: =r")
def _special_register(name: str) -> Definition:
    if name == "dynamic_smem_size":
        return _of_launch("shared")
    return Definition(I32, [], lambda b: b.sub(b.shl(I32(1), _own(b, "lane")), I32(1)))


@defines(r"ptx\.mov\.u32 \$0, %smid; :: =r(?:,~\{memory\})?")
def _multiprocessor() -> Definition:
    return Definition(I32, [], lambda builder: I32(0))


@defines(r"ptx\.mov\.u64 \$0, %(?:clock64|globaltimer); :: =l(?:,~\{memory\})?")
def _clock() -> Definition:
    return Definition(I64, [], lambda builder: call(builder, "emu.tick", I64))


@defines(r"nvvm\.barrier0(?:\.(popc|and|or))?")
def _barrier(reduction: str | None) -> Definition:
    kind = I32(int(Barrier[(reduction or "plain").upper()]))

    def body(builder: ir.IRBuilder, *predicate: ir.Value) -> ir.Value:
        return builder.trunc(wait(builder, State.BARRIER, I32(0), kind, *predicate), I32)

    return Definition(I32, [I32], body) if reduction else Definition(VOID, [], body)


@defines(r"ptx\.bar\.(sync|arrive) \$0, \$1; .*")
def _named_barrier(verb: str) -> Definition:
    def body(builder: ir.IRBuilder, number: ir.Value, threads: ir.Value) -> None:
        call(builder, "emu.fence", VOID)
        wait(builder, State.BARRIER, I32(0), I32(int(Barrier[verb.upper()])), number, threads)

    return Definition(VOID, [I32, I32], body)


@defines("cudaCGGetIntrinsicHandle")
def _grid_group() -> Definition:
    return Definition(I64, [I32], lambda builder, scope: I64(1))


@defines("cudaCGSynchronize")
def _grid_barrier() -> Definition:
    def body(builder: ir.IRBuilder, *_: ir.Value) -> ir.Value:
        wait(builder, State.BARRIER, I32(0), I32(int(Barrier.GRID)))
        return I32(0)

    return Definition(I32, [I64, I32], body)


@defines(r"nvvm\.bar\.warp\.sync")
def _sync_warp() -> Definition:
    return Definition(VOID, [I32], lambda builder, mask: wait(builder, State.SYNC_WARP, mask))


@defines(r"ptx\.activemask\.b32 \$0; :: =r")
def _active_mask() -> Definition:
    return Definition(I32, [], lambda builder: builder.trunc(wait(builder, State.ACTIVE_MASK), I32))


@defines(r"nvvm\.shfl\.sync\.i32")
def _shuffle() -> Definition:
    def body(builder: ir.IRBuilder, mask: ir.Value, mode: ir.Value, *rest: ir.Value) -> ir.Value:
        value, lane, bounds = rest
        mode_and_bounds = builder.or_(builder.shl(mode, I32(16)), builder.and_(bounds, I32(0xFFFF)))
        return _wait_for_pair(builder, State.SHUFFLE, mask, value, lane, mode_and_bounds)

    return Definition(_VALUE_AND_PREDICATE, [I32] * 5, body)


def _mailbox(builder: ir.IRBuilder) -> list[ir.Value]:
    """Return the fields in use. Two sets take turns, as a thread may post before others read."""
    turn = builder.and_(call(builder, "emu.get", I64, I64(field(THREAD, "posts"))), I64(1))
    return [
        builder.add(builder.mul(turn, I64(4)), I64(field(THREAD, f"mail{i}"))) for i in range(4)
    ]


@defines(r"ptx\.// post .*")
def _post() -> Definition:
    def body(builder: ir.IRBuilder, *words: ir.Value) -> None:
        posts = I64(field(THREAD, "posts"))
        call(
            builder,
            "emu.set",
            VOID,
            posts,
            builder.add(call(builder, "emu.get", I64, posts), I64(1)),
        )
        for place, word in zip(_mailbox(builder), words, strict=True):
            call(builder, "emu.set", VOID, place, word)
        wait(builder, State.SYNC_WARP, I32(-1))

    return Definition(VOID, [I64] * 4, body)


@defines(r"ptx\.// peek .*")
def _peek() -> Definition:
    def body(builder: ir.IRBuilder, lane: ir.Value) -> ir.Value:
        lane = builder.zext(builder.and_(lane, I32(31)), I64)
        return struct_of(
            builder, [call(builder, "emu.get_of_lane", I64, lane, p) for p in _mailbox(builder)]
        )

    return Definition(ir.LiteralStructType([I64] * 4), [I32], body)


@defines(r"nvvm\.vote\.sync")
def _vote() -> Definition:
    return Definition(
        _VALUE_AND_PREDICATE, [I32, I32, I1], lambda b, *x: _wait_for_pair(b, State.VOTE, *x)
    )


@defines(r"nvvm\.match\.(any|all)\.sync\.i(32|64)")
def _match(kind: str, bits: str) -> Definition:
    parameters = [I32, ir.IntType(int(bits))]
    if kind == "any":
        return Definition(I32, parameters, lambda b, *x: b.trunc(wait(b, State.MATCH_ANY, *x), I32))
    return Definition(
        _VALUE_AND_PREDICATE, parameters, lambda b, *x: _wait_for_pair(b, State.MATCH_ALL, *x)
    )


@defines(r"nvvm\.membar\.\w+")
def _fence() -> Definition:
    """One thread runs at a time, so memory is always in order. Only the race check cares."""
    return Definition(VOID, [], lambda builder: call(builder, "emu.fence", VOID))


@defines(r"ptx\.brkpt; :: ")
def _nothing() -> Definition:
    return Definition(VOID, [], lambda builder: None)


@defines(r"ptx\.nanosleep\.u32 \$0; :: r")
def _sleep() -> Definition:
    return Definition(VOID, [I32], lambda builder, _: wait(builder, State.READY))


@defines(r"ptx\.trap; :: .*")
def _trap() -> Definition:
    return Definition(VOID, [], lambda builder: wait(builder, State.FAULT, I32(int(Fault.TRAP))))


@defines(r"ptx\.// refuse (.*) :: l,~\{memory\}")
def _refuse(message: str) -> Definition:
    """A portable form stops the kernel in this way. $0 in the message stands for its operand."""
    if message not in REFUSALS:
        REFUSALS.append(message)
    fault, number = I32(int(Fault.REFUSED)), I32(REFUSALS.index(message))
    return Definition(VOID, [I64], lambda b, value: wait(b, State.FAULT, fault, number, value))


@defines(r"nvvm\.isspacep\.shared")
def _is_shared() -> Definition:
    """Only shared memory has cells in which races are looked for."""
    pointer = ir.IntType(8).as_pointer()

    def body(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        cells = call(builder, "emu.check", pointer, address, I64(1), I64(1), I64(0))
        return builder.icmp_unsigned("!=", cells, pointer(None))

    return Definition(I1, [pointer], body)


@defines(r"nvvm\.atomic\.load\.add\.f(32|64)\.\w+")
def _atomic_add(bits: str) -> Definition:
    real = F32 if bits == "32" else F64
    return Definition(
        real, [real.as_pointer(), real], lambda b, *x: b.atomic_rmw("fadd", *x, "monotonic")
    )


@defines(r"nvvm\.atomic\.load\.(inc|dec)\.32\.\w+")
def _atomic_count(direction: str) -> Definition:
    operation = f"u{direction}_wrap"
    return Definition(
        I32, [I32.as_pointer(), I32], lambda b, *x: b.atomic_rmw(operation, *x, "monotonic")
    )


@defines(r"ptx\.(ld)\.global\.\w+\.b(\d+) \$0, \[\$1\]; :: =(\w),l(?:,~\{memory\})?")
@defines(r"ptx\.(st)\.global\.\w+\.b(\d+) \[\$0\], \$1; :: l,(\w)(?:,~\{memory\})?")
def _cached_access(opcode: str, bits: str, register: str) -> Definition:
    word = {"f": F32, "d": F64}.get(register) or ir.IntType(int(bits))
    if opcode == "ld":
        return Definition(word, [word.as_pointer()], lambda builder, pointer: builder.load(pointer))
    return Definition(
        VOID, [word.as_pointer(), word], lambda b, pointer, value: b.store(value, pointer)
    )


@defines("vprintf")
def _print() -> Definition:
    def body(builder: ir.IRBuilder, *pointers: ir.Value) -> ir.Value:
        addresses = [builder.ptrtoint(pointer, I64) for pointer in pointers]
        return builder.trunc(wait(builder, State.PRINT, I32(0), *addresses), I32)

    return Definition(I32, [I8.as_pointer()] * 2, body)
