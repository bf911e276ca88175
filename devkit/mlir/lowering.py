"""Hooks into numba-cuda-mlir's lowering, which turn each opaque operation into an external call.

numba-cuda then compiles all the operations of one function together.
"""

import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir
from numba_cuda_mlir import cuda as mlir_cuda
from numba_cuda_mlir import extending
from numba_cuda_mlir._mlir import ir as mlir_ir
from numba_cuda_mlir._mlir.dialects import func, llvm
from numba_cuda_mlir.lowering_utilities import get_or_insert_function
from numba_cuda_mlir.mlir_lowering import MLIRLower
from numba_cuda_mlir.numba_cuda import types as mlir_types
from numba_cuda_mlir.numba_cuda.core import ir as mlir_steps
from numba_cuda_mlir.numba_cuda.types import Type

from typing_ext.codegen.define import Plan, Value, device_function
from typing_ext.compat import cuda_target, libraries, types
from typing_ext.compat.kernels import compiling
from typing_ext.language.cpp_abi import Prototype

from . import crossing, operations
from .inference import is_bridged, is_bridged_operator, is_bridged_store
from .opaque import Opaque, is_opaque, parsed, to_mlir, to_numba

Operand = tuple[Type, object]
_serial_numbers = itertools.count()


class _External(NamedTuple):
    """A C function that takes the addresses of one operation's operands, and then of its result."""

    name: str
    plan: Plan
    operands: list[Type]
    result: Type
    addresses: int

    def define(self, site: Value) -> None:
        def body(site: Value, *pointers: Value) -> ir.Value:
            addresses = (pointer.llvm for pointer in pointers)
            values = [
                site.beside(to_numba(kind), crossing.received(site, kind, addresses))
                for kind in self.operands
            ]
            result = self.plan.emit(site, *values)
            if to_mlir(self.plan.result) != self.result:
                result = site.beside(self.plan.result, result).cast(to_numba(self.result))
            crossing.leave(site, self.result, result, addresses)
            return site.llvm

        parameters = [types.CPointer(types.uint8)] * self.addresses
        Prototype(self.name, types.none, parameters).define(site.context, site.builder.module, body)


def _run(lower: MLIRLower, plan: Plan, operands: Sequence[Operand], result: Type) -> object:
    """Call the function that will hold a plan's code, and return its result."""
    slots = []
    for part in [part for operand in operands for part in crossing.sent(lower, *operand)]:
        slots.append(lower.alloca(part.type))
        llvm.store(part, slots[-1])
    results = crossing.result_slots(lower, result)
    slots += results
    name, kinds = f"devkit_operation_{next(_serial_numbers)}", [kind for kind, _ in operands]
    signature = mlir_ir.FunctionType.get([slot.type for slot in slots], [])
    get_or_insert_function(name, signature, lower.mlir_gpu_module)
    func.call([], name, slots)
    lower.devkit_externals.append(_External(name, plan, kinds, result, len(slots)))
    return crossing.collected(lower, result, iter(results))


def lower_body(original: Callable[[MLIRLower], None], lower: MLIRLower) -> None:
    """Lower a function, and link the code of its opaque operations."""
    externals: list[_External] = []
    lower.devkit_externals = externals
    original(lower)
    if not externals:
        return

    def define(site: Value) -> None:
        for external in externals:
            external.define(site)

    chip = lower.targetoptions["chip"].removeprefix("sm_")
    number, suffix = int(chip.rstrip("af")), chip.lstrip("0123456789")
    target = (*divmod(number, 10), *suffix)
    with compiling():
        defining = device_function(lambda: Plan(types.none, define, needs_site=True))
        code, files = libraries.compile_beside(defining, target, "ltoir")  # type: ignore[arg-type]
    lower.link_external_item(mlir_cuda.LTOIR(code, name=externals[0].name))
    for file in files:
        lower.link_external_item(_linkable(type(file).__name__, file.data, file.name))


@functools.cache
def _linkable(kind: str, data: str | bytes, name: str) -> object:
    """Return that compiler's form of a file. It links one object only once."""
    return getattr(mlir_cuda, kind)(data, name=name)


def _operand(lower: MLIRLower, variable: mlir_steps.Var) -> Operand:
    kind = lower.get_numba_type(variable.name)
    return kind, None if operations.is_static(to_numba(kind)) else lower.load_var(variable)


def _inner(operands: Sequence[Operand]) -> tuple[types.Type, ...]:
    return tuple(to_numba(kind) for kind, _ in operands)


def _plan_local_array(
    lower: MLIRLower, array: types.Array, extents: Type
) -> tuple[Plan, list[Operand]]:
    """Allocate in the kernel's own frame, since an operation's frame ends with its call."""
    is_tuple = isinstance(extents, mlir_types.BaseTuple)
    shape = tuple(extent.literal_value for extent in (extents if is_tuple else [extents]))
    element = parsed(cuda_target.target_context.get_data_type(array.dtype))
    memory = lower.alloca(element, math.prod(shape))
    pointer = Opaque(types.CPointer(array.dtype))
    address = llvm.ptrtoint(mlir_ir.IntegerType.get_signless(64), memory)
    held = llvm.bitcast(lower.get_mlir_type(pointer), address)
    return operations.array_at(array, shape), [(pointer, held)]


def _plan_call(lower: MLIRLower, call: mlir_steps.Expr) -> tuple[Plan, list[Operand]] | None:
    variables = [*call.args, *dict(call.kws).values()]
    kinds = [lower.get_numba_type(variable.name) for variable in variables]
    kinds += lower.get_numba_type(call.vararg.name) if call.vararg else []
    if not is_bridged(lower.get_numba_type(call.func.name), kinds):
        return None
    operands = [_operand(lower, variable) for variable in (call.func, *variables)]
    if call.vararg:
        operands[1 + len(call.args) : 1 + len(call.args)] = zip(
            lower.get_numba_type(call.vararg.name), lower.load_var(call.vararg), strict=True
        )
    callee, *given = _inner(operands)
    plan = operations.call(callee, tuple(given), tuple(dict(call.kws)))
    if getattr(operands[0][0], "typing_key", None) is mlir_cuda.local.array:
        shape = dict(call.kws).get("shape") or call.args[0]
        return _plan_local_array(lower, plan.result, lower.get_numba_type(shape.name))
    return plan, operands


def _plan_expression(lower: MLIRLower, step: mlir_steps.Expr) -> tuple[Plan, list[Operand]] | None:
    """Return the plan of an expression and its operands, or None if nothing in it is opaque."""
    if step.op == "call":
        return _plan_call(lower, step)
    if step.op in ("binop", "inplace_binop"):
        function, variables = step.fn, [step.lhs, step.rhs]
    elif step.op == "unary":
        function, variables = step.fn, [step.value]
    elif step.op in ("getitem", "static_getitem"):
        index = step.index if step.op == "getitem" else step.index_var
        function, variables = operator.getitem, [step.value, *filter(None, [index])]
    elif step.op in ("getattr", "exhaust_iter"):
        function, variables = None, [step.value]
    else:
        return None
    if not is_bridged_operator(function, [lower.get_numba_type(x.name) for x in variables]):
        return None
    operands = [_operand(lower, variables[0])]
    if step.op == "static_getitem" and isinstance(step.index, (int, slice)):
        operands.append((Opaque(types.literal(step.index)), None))
    else:
        operands += [_operand(lower, variable) for variable in variables[1:]]
    given = _inner(operands)
    if function:
        return operations.builtin(function, given), operands
    is_attribute = step.op == "getattr"
    plan = operations.attribute(given[0], step.attr) if is_attribute else operations.lanes(*given)
    return plan, operands


def _is_of(lower: MLIRLower, step: object, operation: str, kind: type) -> bool:
    """Return whether a step is that operation, on a value with a type of that class."""
    is_it = isinstance(step, mlir_steps.Expr) and step.op == operation
    return is_it and isinstance(lower.get_numba_type(step.value.name), kind)  # type: ignore[attr-defined]


def _constant(lower: MLIRLower, kind: Type, value: object) -> object:
    if isinstance(kind, Opaque) and operations.is_static(kind.inner):
        return llvm.mlir_zero(lower.get_mlir_type(kind))
    return _run(lower, operations.constant(to_numba(kind), value), [], kind)


def lower_assignment(
    original: Callable[..., None], lower: MLIRLower, assignment: mlir_steps.Assign
) -> None:
    target, step = assignment.target, assignment.value
    kind = lower.get_numba_type(target.name)
    if isinstance(step, (mlir_steps.Global, mlir_steps.FreeVar)) and is_opaque(kind):
        lower.store_var(target, _constant(lower, kind, step.value))
    elif is_opaque(kind) and _is_of(lower, step, "getattr", mlir_types.Module):
        module = lower.get_numba_type(step.value.name).pymod
        lower.store_var(target, _constant(lower, kind, getattr(module, step.attr)))
    elif isinstance(step, mlir_steps.Const) and inspect.iscode(step.value):
        lower.store_var(target, None)  # This is a lambda's code, and its type holds the function.
    elif _is_of(lower, step, "getiter", Opaque):
        vector = _operand(lower, step.value)
        lanes = mlir_steps.Var(target.scope, f"{target.name}.lanes", target.loc)
        lower.fndesc.typemap[lanes.name] = as_tuple = vector[0].as_tuple
        lower.store_var(lanes, _run(lower, operations.lanes(vector[0].inner), [vector], as_tuple))
        lower.lower_getiter_expr_assign(target, lanes)
    elif isinstance(step, mlir_steps.Expr) and (planned := _plan_expression(lower, step)):
        lower.store_var(target, _run(lower, *planned, kind))
    else:
        original(lower, assignment)


def lower_store(original: Callable[..., None], lower: MLIRLower, store: mlir_steps.SetItem) -> None:
    """Lower `target[index] = value`."""
    variables = store.target, getattr(store, "index_var", store.index), store.value
    if not is_bridged_store([lower.get_numba_type(x.name) for x in filter(None, variables)]):
        return original(lower, store)
    operands = [_operand(lower, variable) for variable in variables]
    _run(lower, operations.builtin(operator.setitem, _inner(operands)), operands, mlir_types.none)


def allocate_variables(
    original: Callable[..., None], lower: MLIRLower, assignments: dict[str, int]
) -> None:
    """Give each item of a tuple of opaque values its own slot, as a memref can hold none."""
    kinds = {name: lower.get_numba_type(name) for name, count in assignments.items() if count > 1}
    ours = {name: kind for name, kind in kinds.items() if is_opaque(kind)}
    original(lower, {name: count for name, count in assignments.items() if name not in ours})
    lower.varmap |= {name: lower._allocate_stack_slot_for_type(ours[name]) for name in ours}


@extending.lower_cast(Opaque, Opaque)
@extending.lower_cast(Opaque, mlir_types.Any)
@extending.lower_cast(mlir_types.Any, Opaque)
def _cast(context: object, lower: MLIRLower, source: Type, target: Type, value: object) -> object:
    return _run(lower, operations.cast(to_numba(target)), [(source, value)], target)
