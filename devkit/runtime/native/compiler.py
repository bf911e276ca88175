"""A compiler for the small part of Python that the native routines are written in.

Every value is a 64-bit integer, as in C with `intptr_t` for everything. The statements are
assignment, `if`, `for` over a `range`, and `return`. A global name is an integer constant, a
`CFunction` or another routine, and `id(name)` is the address of a global Python object.
"""

import ast
import ctypes
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import ModuleType

from llvmlite import ir

from ...emulator import jit

_WORD, _INT = ir.IntType(64), ir.IntType(32)
_ARITHMETIC = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.BitAnd: "and_",
    ast.RShift: "ashr",
}
_MOST_INLINED_STATEMENTS, _PASSES = 3, ["sroa", "always_inliner"]
_COMPARISONS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.Gt: ">"}


class _Builtin:
    def __call__(self, *args: int) -> int:
        raise TypeError("this function exists only inside a native routine")


word = _Builtin()  # word(address, i) is the i-th word from that address.
set_word = _Builtin()  # set_word(address, i, value) writes it.
stack = _Builtin()  # stack(count) is the address of that many words, until the routine returns.
call_c = _Builtin()  # call_c(pointer, *args) calls a C function that returns an int.


@dataclass(frozen=True)
class CFunction(_Builtin):
    """A function of a C library. A variadic one has `fixed` parameters before the rest."""

    library: Callable[[], object]
    name: str
    returns_int: bool = False
    fixed: int | None = None


class _Routine:
    """Writes the IR of one function."""

    def __init__(
        self, node: ast.FunctionDef, functions: dict[str, ir.Function], module: ModuleType
    ) -> None:
        self.functions, self.globals, function = functions, vars(module), functions[node.name]
        self.builder = ir.IRBuilder(function.append_basic_block())
        assigned = (
            n for n in ast.walk(node) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store
        )
        names = [*(arg.arg for arg in node.args.args), *(n.id for n in assigned)]
        self.variables = {name: self.builder.alloca(_WORD) for name in dict.fromkeys(names)}
        for name, value in zip(names, function.args, strict=False):
            self.builder.store(value, self.variables[name])
        self.statements(node.body[bool(ast.get_docstring(node)) :])
        if not self.builder.block.is_terminated:
            self.builder.ret(_WORD(0))

    def statements(self, nodes: Iterable[ast.stmt]) -> None:
        builder = self.builder
        for node in nodes:
            match node:
                case ast.Assign([ast.Name(name)], value):
                    builder.store(self.value(value), self.variables[name])
                case ast.Return(ast.expr() as value):
                    builder.ret(self.value(value))
                case ast.Expr(value):
                    self.value(value)
                case ast.If(test, body, otherwise):
                    with builder.if_else(self.truth(test)) as branches:
                        for branch, statements in zip(branches, (body, otherwise), strict=True):
                            with branch:
                                self.statements(statements)
                case ast.For(ast.Name(name), ast.Call(ast.Name("range"), bounds), body):
                    self.loop(self.variables[name], [self.value(bound) for bound in bounds], body)
                case _:
                    raise SyntaxError(f"a native routine cannot say {ast.unparse(node)}")

    def loop(self, counter: ir.Value, bounds: list[ir.Value], body: list[ast.stmt]) -> None:
        start, stop, step = [*[_WORD(0)] * (len(bounds) == 1), *bounds, _WORD(1)][:3]
        builder, head = self.builder, self.builder.append_basic_block()
        builder.store(start, counter)
        builder.branch(head)
        builder.position_at_end(head)
        with builder.if_then(builder.icmp_signed("<", builder.load(counter), stop)):
            self.statements(body)
            builder.store(builder.add(builder.load(counter), step), counter)
            builder.branch(head)

    def truth(self, node: ast.expr) -> ir.Value:
        builder = self.builder
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return builder.not_(self.truth(operand))
            case ast.Compare(left, [comparison], [right]):
                operands = self.value(left), self.value(right)
                return builder.icmp_signed(_COMPARISONS[type(comparison)], *operands)
            case ast.BoolOp(operator, [first, *rest]):
                known, before = self.truth(first), builder.block
                with builder.if_then(known if type(operator) is ast.And else builder.not_(known)):
                    late = self.truth(ast.BoolOp(operator, rest) if rest[1:] else rest[0])
                    after = builder.block
                either = builder.phi(known.type)
                either.incomings = [(known, before), (late, after)]
                return either
        return builder.icmp_signed("!=", self.value(node), _WORD(0))

    def value(self, node: ast.expr) -> ir.Value:
        match node:
            case ast.Constant(int(number)):
                return _WORD(number)
            case ast.Name(name) if name in self.variables:
                return self.builder.load(self.variables[name])
            case ast.Name(name):
                return _WORD(int(self.globals[name]))
            case ast.BinOp(left, operator, right):
                operation = getattr(self.builder, _ARITHMETIC[type(operator)])
                return operation(self.value(left), self.value(right))
            case ast.Call(ast.Name("id"), [ast.Name(name)]):
                return _WORD(id(self.globals[name]))
            case ast.Call(ast.Name(name), args):
                return self.call(name, [self.value(arg) for arg in args])
            case ast.Compare() | ast.BoolOp() | ast.UnaryOp(ast.Not()):
                return self.builder.zext(self.truth(node), _WORD)
        raise SyntaxError(f"a native routine cannot say {ast.unparse(node)}")

    def call(self, name: str, args: list[ir.Value]) -> ir.Value:
        builder, callee = self.builder, self.globals[name]
        if name in self.functions:
            return builder.call(self.functions[name], args)
        if callee is stack:
            return builder.ptrtoint(builder.alloca(_WORD, args[0]), _WORD)
        if callee is word or callee is set_word:
            place = builder.gep(builder.inttoptr(args[0], _WORD.as_pointer()), args[1:2])
            return builder.load(place) if callee is word else builder.store(args[2], place)
        if callee is call_c:
            pointer, args, returns_int, fixed = args[0], args[1:], True, None
        else:
            pointer = _WORD(address_of(getattr(callee.library(), callee.name)))
            returns_int, fixed = callee.returns_int, callee.fixed
        parameters = [_WORD] * (len(args) if fixed is None else fixed)
        kind = ir.FunctionType(_INT if returns_int else _WORD, parameters, fixed is not None)
        return builder.sext(builder.call(builder.inttoptr(pointer, kind.as_pointer()), args), _WORD)


def address_of(function: object) -> int:
    """Return the address of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def compile_module(module: ModuleType, exports: list[str]) -> Mapping[str, int]:
    """Compile a module's functions, and return the exports' addresses, which own the code."""
    nodes = [n for n in ast.parse(inspect.getsource(module)).body if isinstance(n, ast.FunctionDef)]
    unit, functions = ir.Module(), {}
    for node in nodes:
        kind = ir.FunctionType(_WORD, [_WORD] * len(node.args.args))
        functions[node.name] = ir.Function(unit, kind, node.name)
        functions[node.name].linkage = "" if node.name in exports else "internal"
        if node.name not in exports and len(node.body) <= _MOST_INLINED_STATEMENTS:
            functions[node.name].attributes.add("alwaysinline")
    for node in nodes:
        _Routine(node, functions, module)
    return jit.load("\n".join(map(str, functions.values())), exports, passes=_PASSES)
