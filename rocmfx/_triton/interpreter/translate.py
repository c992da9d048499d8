"""Turning a kernel's source into a Python function that defers every operation to a `Program`.

Triton's own interpreter instead patches `triton.language` for the whole process, which breaks
any compile that runs meanwhile.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

PROGRAM = "_program"


@functools.cache
def translate(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with a `Program` as its first parameter. Tracebacks show the original lines."""
    lines, first_line = inspect.getsourcelines(function)
    module = ast.parse(textwrap.dedent("".join(lines)))
    definition = module.body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.decorator_list, definition.returns = [], None
    for parameter in definition.args.args:
        parameter.annotation = None
    definition.args.args.insert(0, ast.arg(PROGRAM))
    definition.body = [_Deferring().visit(statement) for statement in definition.body]
    ast.increment_lineno(ast.fix_missing_locations(module), first_line - 1)
    scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    exec(compile(module, function.__code__.co_filename, "exec"), scope)
    return scope[definition.name]


def _defer(method: str, *operands: ast.expr) -> ast.Call:
    callee = ast.Attribute(ast.Name(PROGRAM, ast.Load()), method, ast.Load())
    return ast.Call(callee, list(operands), [])


def _kind(op: ast.AST) -> ast.Constant:
    return ast.Constant(type(op).__name__)


class _Deferring(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        self.generic_visit(node)
        match node:
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                deferred = _defer("binary", _kind(op), left, right)
            case ast.UnaryOp(op, operand):
                deferred = _defer("unary", _kind(op), operand)
            case ast.BoolOp(op, operands):
                nothing = ast.arguments([], [], None, [], [], None, [])
                deferred = _defer("logical", _kind(op), *(ast.Lambda(nothing, x) for x in operands))
            case ast.Call(callee, args, keywords):
                deferred = _defer("call", callee, *args)
                deferred.keywords = keywords
            case ast.Attribute(owner, name, ast.Load()):
                deferred = _defer("attribute", owner, ast.Constant(name))
            case ast.Subscript(owner, index, ast.Load()):
                deferred = _defer("subscript", owner, index)
            case _:
                return ast.copy_location(self._statement(node), node)
        return ast.copy_location(deferred, node)

    @staticmethod
    def _statement(node: ast.AST) -> ast.AST:
        match node:
            case ast.If() | ast.IfExp() | ast.While():
                node.test = _defer("truth", node.test)
            case ast.Assign([target]):
                unpacks = isinstance(target, ast.Tuple)
                node.value = _defer("variables" if unpacks else "variable", node.value)
            case ast.AugAssign(ast.Name(name) as target, op, operand):
                result = _defer("binary", _kind(op), ast.Name(name, ast.Load()), operand)
                return ast.Assign([target], _defer("variable", result))
        return node
