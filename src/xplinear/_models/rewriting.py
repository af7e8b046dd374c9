"""Finding in a method's source where a layer's result goes to one function and nowhere else.

There, ``f(self.layer(X))`` becomes ``self.HELPER(f, self.layer, X)``. That is the same call
whatever the two are by then, so nothing here depends on what the module holds.
"""

import ast
import contextlib
import functools
import itertools
import linecache
import warnings
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, TypeAlias

HELPER = "_xplinear_activated"

# The function as the method spells it, such as "self.act" or "F.relu", and the layer's attribute.
Pair: TypeAlias = tuple[str, str]

# With these, a variable can be read where the source does not show it.
_INTROSPECTION = {"locals", "vars", "eval", "exec", "_getframe", "currentframe"}


@functools.cache
def pairs_in(method: FunctionType) -> frozenset[Pair]:
    """Every pair that `rewritten` can join. There are none if the source is not at hand."""
    parsed = _parsed(undecorated(method))
    return frozenset(() if parsed is None else (pair for pair, *_ in _uses(parsed[1])))


def undecorated(method: FunctionType) -> FunctionType:
    cell = _cell_of_wrapped(method)
    return method if cell is None else undecorated(cell.cell_contents)


def rewritten(method: FunctionType, pairs: frozenset[Pair]) -> FunctionType:
    if (inside := _cell_of_wrapped(method)) is not None:  # the same decorator, around the new one
        cell = CellType(rewritten(inside.cell_contents, pairs))
        closure = tuple(cell if each is inside else each for each in method.__closure__ or ())
        return _twin(method, method.__code__, closure)
    parsed = _parsed(method)
    if parsed is None:
        return method
    tree, definition = parsed
    while use := next((use for use in _uses(definition) if use[0] in pairs), None):
        _, outer, inner, drop_statement = use
        helper = ast.Attribute(inner.func.value, HELPER, ast.Load())
        outer.func, outer.args = helper, [outer.func, inner.func, *inner.args]
        drop_statement()
    code = _compiled(ast.fix_missing_locations(tree), method.__code__)
    assert code is not None
    return _twin(method, code, method.__closure__)


def _twin(method: FunctionType, code: CodeType, closure: Any) -> FunctionType:
    twin = FunctionType(code, method.__globals__, None, method.__defaults__, closure)
    twin.__kwdefaults__ = method.__kwdefaults__
    functools.update_wrapper(twin, method)  # decorators read a method's signature
    return twin


def _cell_of_wrapped(method: FunctionType) -> CellType | None:
    wrapped = getattr(method, "__wrapped__", None)
    for cell in method.__closure__ or () if type(wrapped) is FunctionType else ():
        with contextlib.suppress(ValueError):  # an empty cell
            if cell.cell_contents is wrapped:
                return cell
    return None


def _parsed(method: FunctionType) -> tuple[ast.Module, ast.FunctionDef] | None:
    """Its file and its definition, if they compile to the very code that is running."""
    code = method.__code__
    source = "".join(linecache.getlines(code.co_filename, method.__globals__))
    if not code.co_argcount or _INTROSPECTION.intersection(code.co_names):
        return None
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
        for node in ast.walk(tree) if _compiled(tree, code) == code else ():
            if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
                first = node.decorator_list[0] if node.decorator_list else node
                if first.lineno == code.co_firstlineno:
                    return tree, node
    return None


def _compiled(tree: ast.Module, like: CodeType) -> CodeType | None:
    """The code of one function. The whole file is compiled, never run, since context shapes it."""
    with warnings.catch_warnings(action="ignore"):
        waiting = [compile(tree, like.co_filename, "exec", dont_inherit=True)]
    while waiting:
        code = waiting.pop()
        if (code.co_qualname, code.co_firstlineno) == (like.co_qualname, like.co_firstlineno):
            return code
        waiting += [each for each in code.co_consts if isinstance(each, CodeType)]
    return None


def _uses(definition: ast.FunctionDef) -> Iterator[tuple[Pair, Any, Any, Any]]:
    """Each pair with its two calls, and a function that removes the inner call's own statement."""
    nodes: list[Any] = list(ast.walk(definition))[1:]
    names = [node for node in nodes if isinstance(node, ast.Name)]
    this = (definition.args.posonlyargs + definition.args.args)[0].arg
    is_rebound = any(name.id == this and not isinstance(name.ctx, ast.Load) for name in names)
    # An inner scope, or a handler of an error, could see a variable between two statements.
    watchers = ast.FunctionDef, ast.ClassDef, ast.Lambda, ast.Try, ast.Global, ast.Nonlocal
    if is_rebound or any(isinstance(node, watchers) for node in nodes):
        return
    for node in nodes:
        if _is_simple_call(node) and (layer := _layer_called(node.args[0], this)):
            yield (ast.unparse(node.func), layer), node, node.args[0], lambda: None
    for block, first, second in _neighbours(definition):
        variable, layer = _assigned(first), _layer_called(getattr(first, "value", None), this)
        outer = _first_call_on(variable, second) if variable and layer else None
        if outer is None:
            continue
        is_last_use = isinstance(second, ast.Return) or _assigned(second) == variable
        scope = ast.walk(second) if is_last_use else names
        uses = [each for each in scope if isinstance(each, ast.Name) and each.id == variable]
        # Elsewhere it may stand only where it is assigned: `+=` reads it, though it is a store.
        if len(uses) == (1 if isinstance(second, ast.Return) else 2):
            pair = ast.unparse(outer.func), layer
            yield pair, outer, first.value, functools.partial(block.remove, first)


def _neighbours(definition: ast.FunctionDef) -> Iterator[tuple[list[Any], Any, Any]]:
    for node in ast.walk(definition):
        for block in (getattr(node, "body", None), getattr(node, "orelse", None)):
            if isinstance(block, list):
                yield from ((block, *pair) for pair in itertools.pairwise(block))


def _assigned(statement: ast.stmt) -> str:
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return targets[0].id if len(targets) == 1 and isinstance(targets[0], ast.Name) else ""


def _first_call_on(variable: str, statement: ast.stmt) -> Any:
    """The call ``f(variable)``, if the statement computes nothing before it."""
    node = statement.value if isinstance(statement, (ast.Assign, ast.Return)) else None
    while True:
        if isinstance(node, ast.BinOp):
            node = node.left
        elif isinstance(node, ast.Call) and node.args and _is_dotted(node.func):
            argument = node.args[0]
            if isinstance(argument, ast.Name):
                return node if argument.id == variable and _is_simple_call(node) else None
            node = argument
        else:
            return None


def _layer_called(node: Any, this: str) -> str:
    """The name in ``self.name(X)``."""
    is_call = _is_simple_call(node) and isinstance(node.func, ast.Attribute)
    return node.func.attr if is_call and getattr(node.func.value, "id", None) == this else ""


def _is_simple_call(node: Any) -> bool:
    has_one_argument = isinstance(node, ast.Call) and len(node.args) == 1 and not node.keywords
    return has_one_argument and not isinstance(node.args[0], ast.Starred) and _is_dotted(node.func)


def _is_dotted(node: ast.expr) -> bool:
    return _is_dotted(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)
