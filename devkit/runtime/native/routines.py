"""The native path itself. `compiler` turns these functions into machine code.

A call is read into a key, which finds a `Recording` of an earlier call like it. Whatever is out
of the ordinary is a miss, which has no effect, and leaves the call to the Python executor.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import NamedTuple

from ..arrays.array import ALIGNMENT
from ..device import driver
from .compiler import CFunction, call_c, set_word, stack, word

_python = functools.partial(CFunction, lambda: ctypes.pythonapi)
_cuda = functools.partial(CFunction, lambda: driver.library(), returns_int=True)
retain, release = _python("Py_IncRef"), _python("Py_DecRef")
call = _python("PyObject_CallFunctionObjArgs", fixed=1)  # A 0 ends its arguments.
call_with_tuple, dict_item = _python("PyObject_CallObject"), _python("PyDict_GetItemWithError")
new_tuple, set_item = _python("PyTuple_New"), _python("PyTuple_SetItem")
new_bytes, get_attribute = _python("PyBytes_FromStringAndSize"), _python("PyObject_GetAttr")
new_integer, integer = _python("PyLong_FromSsize_t"), _python("PyLong_AsSsize_t")
has_error, clear_error = _python("PyErr_Occurred"), _python("PyErr_Clear")
error_matches = _python("PyErr_ExceptionMatches", returns_int=True)
drop_gil, take_gil = _python("PyEval_SaveThread"), _python("PyEval_RestoreThread")
copy_bytes = CFunction(lambda: ctypes, "memmove")
context_id, pointer_attribute = _cuda("cuCtxGetId"), _cuda("cuPointerGetAttribute")
capture_status = _cuda("cuStreamIsCapturing")
DEVICE_ORDINAL, DLPACK_COMPLEX = 9, 5
HAS_ONE_GPU = False  # This is set before compiling. With one GPU, every array lies on it.
# An object's header ends with its class. A tuple's or bytes object's length comes next.
HEADER, TUPLE_ITEMS, BYTES_DATA = object.__basicsize__, tuple.__basicsize__, bytes.__basicsize__ - 1
TRUE, NONE, EXCEPTION, REQUIRES_GRAD = True, None, Exception, "requires_grad"

# This is os.environ's own dictionary, which is many times quicker to look into.
ENVIRONMENT, DEVICE_VARIABLE = (
    vars(os.environ).get("_data", {}),
    os.environ.encodekey("DEVKIT_DEVICE"),
)

NOTHING, NUMBER, TUPLE, COMPOSITE, DESCRIBED, ATTRIBUTES, TENSOR = range(7)


class Reader(NamedTuple):
    """How to read the values of one class.

    The `details` that each method needs are:
        COMPOSITE: the name "_parts".
        DESCRIBED: a function that gives a leaf's address and then any facts for the key.
        ATTRIBUTES: the names that lead from a leaf to its address, and the names of its facts.
        TENSOR: the address of DLPack's C table, `is_grad_enabled`, `is_neg` and `is_conj`.
    """

    method: int
    details: tuple[object, ...] = ()


class Recording(NamedTuple):
    """A plan as tables of words. A source is the number of a leaf, or of an allocation after them.

    The last source is the call's own copy of `image`, which holds the launches' parameters.
    """

    image: bytes
    hazards: bytes  # Two sources, a range of distances where they overlap, and one that is safe.
    allocations: bytes  # A function, the tuple of its arguments, and a function for the address.
    patches: bytes  # A position in the image, a source, an offset, an encoder and `is_scalar`.
    calls: bytes  # A function of the driver, and the position of its four arguments in the image.
    announcements: bytes  # A function, and the leaf that it tells about its write.
    results: int
    finish: Callable[..., object] | None
    fail: Callable[[int], None]
    uncaptured_stream: int  # If this stream is capturing, the allocations need the executor.
    torch_device: Callable[[], int] | None  # torch allocates on this GPU. It must be `device`.
    device: int
    kept: object  # This owns the objects whose addresses are in the tables.


IMAGE, HAZARDS, ALLOCATIONS, PATCHES, CALLS, ANNOUNCEMENTS = range(6)
RESULTS, FINISH, FAIL, STREAM, TORCH_DEVICE, DEVICE = range(6, 12)
READERS: dict[type, Reader] = {}

# A call's state is five lists on the stack, each a count and then its items, and one flag.
CAPACITY, MOST_FOR_A_VALUE = 1024, 160
WORDS, FACTS, OWNED, LEAVES, SOURCES, HAS_STARTED = range(0, 48 * CAPACITY, 8 * CAPACITY)


def length(tuple_or_bytes: int) -> int:
    return word(tuple_or_bytes + HEADER, 0)


def item(items: int, i: int) -> int:
    return word(items + TUPLE_ITEMS, i)


def push(items: int, value: int) -> int:
    set_word(items, 0, word(items, 0) + 1)
    set_word(items, word(items, 0), value)
    return value


def own(state: int, new: int) -> int:
    """Have a new reference released when the call ends. Null stays null."""
    return push(state + OWNED, new)


def add_leaf(state: int, value: int, address: int) -> int:
    push(state + WORDS, (address & ALIGNMENT - 1) - (address == 0))
    push(state + SOURCES, address - (address & ALIGNMENT - 1))
    return push(state + LEAVES, value)


def read_tensor(state: int, tensor: int, details: int) -> int:
    """A DLTensor's words are its data, device, rank and dtype, shape, strides and offset."""
    table = integer(item(details, 0))
    found = stack(7)
    if call_c(word(table, 5), tensor, found) or word(found, 2) & 0xFFFFFFFF > 64:
        return 0
    device = push(state + WORDS, word(found, 1))
    for axis in range(push(state + WORDS, word(found, 2)) & 0xFFFFFFFF):
        push(state + WORDS, word(word(found, 3), axis))
        push(state + WORDS, word(word(found, 4), axis))
    if call_c(word(table, 6), device & 0xFFFFFFFF, device >> 32, found + 48):
        return 0
    push(state + WORDS, word(found, 6))
    tracks_gradient = own(state, get_attribute(tensor, id(REQUIRES_GRAD)))
    if tracks_gradient == id(TRUE):
        tracks_gradient = own(state, call(item(details, 1), 0))
    if not push(state + WORDS, tracks_gradient):
        return 0
    for flag in range(2, 3 + (word(found, 2) >> 32 & 0xFF == DLPACK_COMPLEX)):
        is_lazy = own(state, call(item(details, flag), tensor, 0))
        if not is_lazy or is_lazy == id(TRUE):
            return 0
    return add_leaf(state, tensor, word(found, 0) + word(found, 5))


def read_address(state: int, value: int, number: int) -> int:
    """Add a leaf whose address is the Python integer `number`, with the GPU that holds it."""
    address = integer(number)
    if address + 1 == 0:
        return 0
    if address and not HAS_ONE_GPU:
        push(state + WORDS, 0)  # The driver writes the number of the GPU here.
        if pointer_attribute(state + WORDS + 8 * word(state + WORDS, 0), DEVICE_ORDINAL, address):
            return 0
    return add_leaf(state, value, address)


def read_attributes(state: int, value: int, path: int, names: int) -> int:
    for i in range(length(names)):
        if not push(state + FACTS, own(state, get_attribute(value, item(names, i)))):
            return 0
    found = value
    for i in range(length(path)):
        found = own(state, get_attribute(found, item(path, i)))
        if not found:
            return 0
    return read_address(state, value, found)


def read_items(state: int, items: int, first: int) -> int:
    for i in range(first, push(state + WORDS, length(items))):
        if not read(state, item(items, i)):
            return 0
    return 1


def read(state: int, value: int) -> int:
    """Add a value to the key, and its leaves to the state. Return 0 for a miss."""
    reader = dict_item(id(READERS), push(state + WORDS, word(value + HEADER - 8, 0)))
    used = word(state + WORDS, 0) + word(state + FACTS, 0) + word(state + OWNED, 0)
    if not reader or used > CAPACITY - MOST_FOR_A_VALUE:
        return 0
    method = integer(item(reader, 0))
    details = item(reader, 1)
    if method == TENSOR:
        return read_tensor(state, value, details)
    if method == ATTRIBUTES:
        return read_attributes(state, value, item(details, 0), item(details, 1))
    if method == NOTHING:
        return 1
    if method == NUMBER:
        return add_leaf(state, value, 0)
    if method == TUPLE:
        return read_items(state, value, 0)
    if method == COMPOSITE:
        found = own(state, get_attribute(value, item(details, 0)))
        return found and push(state + FACTS, item(found, 0)) and read_items(state, found, 1)
    found = own(state, call(item(details, 0), value, 0))
    if not found:
        return 0
    for i in range(1, length(found)):
        push(state + FACTS, item(found, i))
    return read_address(state, value, item(found, 0))


def make_key(state: int, args: int) -> int:
    """Return a call's key. `args` points to its operation, its arguments and its options."""
    for start in range(WORDS, HAS_STARTED + 1, 8 * CAPACITY):
        set_word(state + start, 0, 0)
    push(state + WORDS, 0)
    if context_id(0, state + WORDS + 8) or not read_items(state, word(args, 1), 0):
        return 0
    push(state + FACTS, word(args, 0))
    push(state + FACTS, word(args, 2))
    device = dict_item(id(ENVIRONMENT), id(DEVICE_VARIABLE))
    if device:
        push(state + FACTS, device)
    if not push(
        state + FACTS, own(state, new_bytes(state + WORDS + 8, 8 * word(state + WORDS, 0)))
    ):
        return 0
    return tuple_of(state, state + FACTS + 8, word(state + FACTS, 0))


def tuple_of(state: int, objects: int, count: int) -> int:
    made = own(state, new_tuple(count))
    for i in range(count * (made != 0)):
        retain(word(objects, i))
        set_item(made, i, word(objects, i))
    return made


def first_row(recording: int, table: int) -> int:
    return item(recording, table) + BYTES_DATA


def end_of_rows(recording: int, table: int) -> int:
    return first_row(recording, table) + length(item(recording, table))


def is_safe(state: int, recording: int) -> int:
    """Return whether the arrays overlap as they did in the recorded call, and nothing captures."""
    sources = state + SOURCES + 8
    for row in range(first_row(recording, HAZARDS), end_of_rows(recording, HAZARDS), 40):
        distance = word(sources, word(row, 0)) - word(sources, word(row, 1))
        if word(row, 2) < distance and distance < word(row, 3) and distance != word(row, 4):
            return 0
    current = item(recording, TORCH_DEVICE)  # Equal small integers are one object.
    if current != id(NONE) and own(state, call(current, 0)) != item(recording, DEVICE):
        return 0
    stream = integer(item(recording, STREAM))
    status = stack(1)
    return not stream or not (capture_status(stream, status) or word(status, 0) & 0xFFFFFFFF)


def allocate(state: int, recording: int) -> int:
    for row in range(first_row(recording, ALLOCATIONS), end_of_rows(recording, ALLOCATIONS), 24):
        made = push(state + LEAVES, own(state, call_with_tuple(word(row, 0), word(row, 1))))
        if not made:
            return 0
        address = own(state, call(word(row, 2), made, 0))
        if not address:
            return 0
        push(state + SOURCES, integer(address))
    return 1


def patch(state: int, recording: int, image: int) -> int:
    for row in range(first_row(recording, PATCHES), end_of_rows(recording, PATCHES), 40):
        address = word(state + SOURCES + 8, word(row, 1)) + word(row, 2)
        if word(row, 3):
            if word(row, 4):
                data = call(word(row, 3), word(state + LEAVES + 8, word(row, 1)), 0)
            else:
                number = new_integer(address)
                data = call(word(row, 3), number, 0)
                release(number)
            if not data:
                return 0
            copy_bytes(image + word(row, 0), data + BYTES_DATA, length(data))
            release(data)
        else:
            set_word(image + word(row, 0), 0, address)
    return 1


def start(state: int, recording: int, image: int) -> int:
    """A launch may block, so other threads run meanwhile. If the first fails, that is a miss."""
    for row in range(first_row(recording, CALLS), end_of_rows(recording, CALLS), 16):
        args = image + word(row, 1)
        thread = drop_gil()
        status = call_c(word(row, 0), word(args, 0), word(args, 1), word(args, 2), word(args, 3))
        take_gil(thread)
        if status:
            if word(state + HAS_STARTED, 0):
                own(state, call(item(recording, FAIL), own(state, new_integer(status)), 0))
            return 0
        set_word(state + HAS_STARTED, 0, 1)
    for row in range(
        first_row(recording, ANNOUNCEMENTS), end_of_rows(recording, ANNOUNCEMENTS), 16
    ):
        if not own(state, call(word(row, 0), word(state + LEAVES + 8, word(row, 1)), 0)):
            return 0
    return 1


def replay(state: int, recording: int) -> int:
    """Return the value of the call."""
    retain(own(state, recording))  # Another thread may clear the cache.
    results = state + LEAVES + 8 + 8 * word(state + LEAVES, 0)
    size = length(item(recording, IMAGE))
    image = copy_bytes(stack(size >> 3), first_row(recording, IMAGE), size)
    if not (is_safe(state, recording) and allocate(state, recording)):
        return 0
    push(state + SOURCES, image)
    if not (patch(state, recording, image) and start(state, recording, image)):
        return 0
    count = integer(item(recording, RESULTS))
    if item(recording, FINISH) != id(NONE):
        return own(state, call_with_tuple(item(recording, FINISH), tuple_of(state, results, count)))
    if count:
        return word(results, 0)
    return id(NONE)


def finish(state: int, value: int, missed: int) -> int:
    """Release what the call owns. An error before anything has started is only a miss."""
    if not (value or word(state + HAS_STARTED, 0)) and (
        not has_error() or error_matches(id(EXCEPTION))
    ):
        clear_error()
        value = missed
    retain(value)
    for i in range(word(state + OWNED, 0)):
        release(word(state + OWNED + 8, i))
    return value


def key(context: int, args: int, count: int) -> int:
    """This builtin and `repeat` get a tuple of the cache and the value for a miss as `context`."""
    state = stack(5 * CAPACITY + 1)
    return finish(state, make_key(state, args), item(context, 1))


def repeat(context: int, args: int, count: int) -> int:
    state = stack(5 * CAPACITY + 1)
    value = make_key(state, args)
    if value:
        value = dict_item(item(context, 0), value)
    if value:
        value = replay(state, value)
    return finish(state, value, item(context, 1))
