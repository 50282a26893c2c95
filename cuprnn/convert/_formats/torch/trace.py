"""Where the values go in a TorchScript model. Its text is followed as data; nothing in it is run."""

import ast
import collections
import functools
import json
import re
from collections.abc import MutableMapping, Sequence
from typing import Any, TypeAlias

from cuprnn.convert._formats.graphs.terms import Term, literal
from cuprnn.convert._formats.pickles.tree import Tree, children
from cuprnn.convert._formats.pickles.unpickle import Inert
from cuprnn.convert._formats.torch.operators import Operators
from cuprnn.convert._guards import check_depth
from cuprnn.convert._source import Archive
from cuprnn.convert._state_dict import Module
from cuprnn.convert._wiring import Other

Names: TypeAlias = MutableMapping[str, Any]
_CALL = re.compile(r"torch\.(lstm|gru|rnn_tanh|rnn_relu)(_cell)?\(")
_SETTINGS = re.compile(r'"\{\\"spec\\": .*?\}"(?=[,\n])')  # JSON in a string, for cuprnn's own operator
_MAX_TEXT = 2 << 20
_ROOTS = ("torch", "ops", "__torch__", "CONSTANTS", "annotate", "unchecked_cast", "getattr", "int", "bool")


class Code:
    def __init__(self, archive: Archive, root: str) -> None:
        self._archive, self._folder, self._files = archive, f"{root}/code/", set(archive.names)
        self.text = functools.cache(self._read)

    def _read(self, path: str) -> str:
        file = f"{self._folder}{path.replace('.', '/')}.py"
        return self._archive.read_metadata(file).decode(errors="replace") if file in self._files else ""

    def module(self, class_name: str) -> Module:
        """Scripting keeps a module's settings as constants. Tracing leaves only the calls."""
        path, _, name = class_name.rpartition(".")
        body = self.text(path).partition(f"class {name}(")[2].partition("\nclass ")[0]
        if "ops.cuprnn.forward(" in body and (text := _SETTINGS.search(body)):
            return Module.of_cuprnn(json.loads(json.loads(text[0])))
        setting = re.search(r'(?:mode|nonlinearity) : Final\[str\] = "(?:RNN_)?(?i:(relu|tanh))"', body)
        cells = {f"rnn_{setting[1].lower()}"} if setting else {call[1] for call in _CALL.finditer(body)}
        if not cells and name == "RNNCell" and path.startswith("__torch__.torch.nn."):
            cells = {f"rnn_{function}" for function in re.findall(r"torch\.(relu|tanh)_?\(", body)}
        batch_first = "batch_first : Final[bool] = True" in body
        return Module({"cell": cells.pop()} if len(cells) == 1 else {}, batch_first)


class _Dotted(tuple[str, ...]):
    """The name of a function."""


class Trace:
    """`variables` has the name in the code of each list, by its `id`."""

    def __init__(self, tree: Tree, code: Code) -> None:
        self.operators = Operators(tree.arrays)
        self.variables: dict[int, str] = {}
        self._tree, self._code, self._defined = tree, code, functools.cache(self._definitions)
        self.operators.names |= {value: name for name, value in tree.objects.items()}
        self._attributes = functools.cache(lambda module: dict(children(module)))
        self._modules: list[Inert] = []
        self._doubts = 0  # the loops and the undecided branches around the present statement

    def methods(self, module: Inert) -> list[str]:
        path, _, name = module.name.rpartition(".")
        return [method for owner, method in self._defined(path) if owner == name]

    def follow(self, module: Inert, method: str) -> list[Term]:
        """What the method returns, given the model's inputs."""
        names = [arg.arg for arg in self._method(module, method).args.args[1:]]
        result = self._call(module, method, [Term("input", label=Other(name, "the input")) for name in names])
        return list(self.operators.terms_in(result))

    def _definitions(self, path: str) -> dict[tuple[str, str], ast.FunctionDef]:
        """By class and name."""
        if len(text := self._code.text(path)) > _MAX_TEXT:
            raise ValueError("it is too long to parse")
        body = ast.parse(text).body
        scopes = [("", body), *((each.name, each.body) for each in body if isinstance(each, ast.ClassDef))]
        return {(owner, f.name): f for owner, own in scopes for f in own if isinstance(f, ast.FunctionDef)}

    def _method(self, module: Inert, method: str) -> ast.FunctionDef:
        path, _, name = module.name.rpartition(".")
        return self._defined(path)[name, method]

    def _call(self, module: Inert, method: str, args: list[Any]) -> object:
        self._modules.append(module)
        result = self._result(self._method(module, method), [module, *args])
        self._modules.pop()
        return result

    def _result(self, function: ast.FunctionDef, args: list[Any]) -> object:
        check_depth(len(self._modules))
        names = {arg.arg: value for arg, value in zip(function.args.args, args, strict=True)}
        self._block(function.body, names)
        return names.get("return")

    def _block(self, body: Sequence[ast.stmt], names: Names) -> None:
        for statement in body:
            match statement:
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, self._value(value, names), names)
                case ast.Return(ast.expr() as value):
                    names["return"] = self._value(value, names)
                case ast.Expr(value):
                    self._value(value, names)
                case ast.With(_, inner):
                    self._block(inner, names)
                case ast.If():
                    self._branch(statement, names)
                case ast.For() | ast.While():
                    self._loop(statement, names)

    def _assign(self, target: ast.expr, value: object, names: Names) -> None:
        match target:
            case ast.Name(name):
                names[name], self.variables[id(value)] = value, name
            case ast.Tuple(parts):
                for index, part in enumerate(parts):
                    self._assign(part, _item(value, index), names)
            case ast.Attribute(owner, name):
                self._attributes(self._value(owner, names))[name] = self._other("an attribute", value)

    def _branch(self, statement: ast.If, names: Names) -> None:
        sides, test = [statement.body, statement.orelse], self._value(statement.test, names)
        sides = (
            [sides[not test]] if isinstance(test, bool) else [s for s in sides if not any(map(_raises, s))]
        )
        if len(sides) == 1:
            return self._block(sides[0], names)
        ends = [self._doubtful(side, names) for side in sides]
        for name in {name for end in ends for name in end.maps[0]}:
            names[name] = self._either(*(end.get(name) for end in ends))
        return None

    def _loop(self, loop: ast.For | ast.While, names: Names) -> None:
        for name, value in self._doubtful(loop.body, names).maps[0].items():
            names[name] = self._other("a loop", [value, names.get(name)])

    def _doubtful(self, body: Sequence[ast.stmt], names: Names) -> collections.ChainMap[str, object]:
        self._doubts += 1
        self._block(body, own := collections.ChainMap[str, Any]({}, names))
        self._doubts -= 1
        return own

    def _either(self, a: object, b: object) -> object:
        self.operators.budget.spend()
        if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
            return list(map(self._either, a, b))
        for one, other in ((a, b), (b, a)):
            # torch.nn's layers also take x without a batch axis. The case with one is followed.
            if one is other or (
                isinstance(one, Term) and one.op.endswith("squeeze") and one.args[0] is other
            ):
                return other
        return Term("either", *self.operators.terms_in([a, b]), label=Other("", "a branch"))

    def _other(self, kind: str, value: object) -> Term:
        return Term("other", *self.operators.terms_in(value), label=Other("", kind))

    def _value(self, node: ast.expr, names: Names) -> Any:
        self.operators.budget.spend()
        match node:
            case ast.Constant(value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.Name(name):
                return names[name] if name in names else _Dotted([name]) if name in _ROOTS else Term("other")
            case ast.List(items) | ast.Tuple(items):
                return [self._value(item, names) for item in items]
            case ast.Attribute(owner, name):
                return self._attribute(self._value(owner, names), name)
            case ast.Subscript(whole, ast.Constant(int() as index)):
                return _item(self._value(whole, names), index)
            case ast.Call(function, arguments, keywords):
                args = [self._value(arg, names) for arg in (*arguments, *(each.value for each in keywords))]
                if not isinstance(function, ast.Attribute):
                    return self._applied(self._value(function, names), args)
                if isinstance(owner := self._value(function.value, names), Inert):
                    return self._call(owner, function.attr, args)
                return self._applied(self._attribute(owner, function.attr), args)
        parts = [
            self._value(part, names) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)
        ]
        return self._other(type(node).__name__, parts)

    def _attribute(self, owner: object, name: str) -> Any:
        if owner == ("CONSTANTS",):
            return self._held(f"CONSTANTS.{name[1:]}", Term("other"))
        if isinstance(owner, _Dotted):
            return _Dotted([*owner, name])
        if not isinstance(owner, Inert):
            return owner
        value = self._attributes(owner).get(name, Term("other"))
        if isinstance(value, Term | int | float | str | None):
            return value
        return self._held(f"{self.operators.names[owner]}.{name}".removeprefix("."), value)

    def _held(self, name: str, value: object) -> Any:
        """The array, the module or the packed weights of this name."""
        if name in self._tree.arrays:
            return self.operators.stored(name)
        value = self._tree.objects.get(name, value)
        return value if isinstance(value, Inert) and value.name.startswith("__torch__.") else Term("other")

    def _applied(self, function: Any, args: list[Any]) -> Any:
        match function, args:
            case ["annotate" | "unchecked_cast" | "int" | "bool"], [*_, value]:
                return value
            case ["getattr"], [owner, str() as name]:
                return self._attribute(owner, name)
            case ["torch", "__not__"], [bool() as value]:
                return not value
            case ["torch", "__is__" | "__isnot__" as op], [value, None] if not _may_be_none(value):
                return (value is None) == (op == "__is__")
            case ["torch", "append"], [list() as items, item]:
                return items.append(self._other("a loop", item) if self._doubts else item)
            case ["__torch__", *_, name], _:
                definition = self._defined(".".join(function[:-1])).get(("", name))
                return self._result(definition, args) if definition else args  # or else a named tuple
            case ["torch" | "ops", *_, op], _:
                path, _, kind = (module := self._modules[-1]).name.rpartition(".")
                name = self.operators.names[module]
                label = Other(
                    name, kind if path.startswith("__torch__.torch.") and "container" not in path else op
                )
                return self.operators.apply(op, args, label, name, not self._doubts)
        return self._other("a call", [function, args])


def _may_be_none(value: object) -> bool:
    """What is computed from no tensor is not known to be one."""
    return isinstance(value, Term) and value.op == "other" and not value.args


def _item(whole: object, index: int) -> object:
    if isinstance(whole, Term) and whole.op == "shape":
        return Term("gather", whole, literal(index), detail=0)
    return whole[index] if isinstance(whole, list) else whole


def _raises(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(_, "RaiseException"))):
            return True
    return False
