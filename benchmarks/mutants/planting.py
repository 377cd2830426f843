"""Makes small faults in an operator's source mechanically, and registers the result."""

import __future__

import ast
import copy
import importlib
import inspect
import types

import attrs

import opgraph as og

NAME = "Subject"
_REGISTERING = ("register_op", "array_kernel")
_COMPARISONS = {
    ast.Lt: (ast.LtE, ast.Gt), ast.LtE: (ast.Lt, ast.GtE), ast.Gt: (ast.GtE, ast.Lt), ast.GtE: (ast.Gt, ast.LtE),
    ast.Eq: (ast.NotEq,), ast.NotEq: (ast.Eq,), ast.Is: (ast.IsNot,), ast.IsNot: (ast.Is,),
}  # fmt: skip
_OPPOSITE_BOUNDS = {"maximum": "minimum", "minimum": "maximum", "max": "min", "min": "max", "Max": "Min", "Min": "Max"}
_OTHER_DTYPES = {"float64": "float16", "int64": "int32", "FLOATS": "NUMBERS", "INDICES": "NUMBERS"}
_OTHER_WORDS = _OPPOSITE_BOUNDS | _OTHER_DTYPES


@attrs.frozen
class Mutant:
    kind: str
    part: str  # rule, kernel or gradient
    text: str  # what was changed into what
    definitions: list  # for each of the subject's modules, its syntax trees


def definitions_of(subject):
    """For each of the subject's modules, the syntax trees of its definitions, less the decorators that register."""
    found = []
    for module, names in subject.sources:
        trees = {getattr(tree, "name", ""): tree for tree in ast.parse(inspect.getsource(_module(module))).body}
        found.append([trees[name] for name in names])
        for tree in found[-1]:
            tree.decorator_list = [d for d in tree.decorator_list if not ast.unparse(d).startswith(_REGISTERING)]
    return found


def register(subject, definitions):
    """Register the definitions as the operator `Subject`, with its one kernel on the CPU. Returns both."""
    inferer = None
    for (module, _), trees in zip(subject.sources, definitions):
        namespace = vars(_module(module)) | {"__name__": __name__, "NUMBERS": og.dtypes.NUMBERS}
        if inferer:  # a kernel that serves several operators asks which one it has
            namespace["ops"] = types.SimpleNamespace(**vars(og.ops) | {subject.name: inferer})
        tree = ast.fix_missing_locations(ast.Module(trees, []))
        exec(compile(tree, module, "exec", __future__.annotations.compiler_flag * (not subject.is_users)), namespace)
        if not inferer:
            inferer = namespace[subject.name]
            for definition in trees:
                namespace[definition.name].__module__ = module  # annotations are read there
    kernel = namespace[trees[-1].name]
    og.register_op(NAME)(inferer)
    og.register_kernel(NAME, name="kernel")(kernel)
    return inferer, kernel


def mutants_of(subject, random):
    """Yields every mutant that differs from the subject by one change, in a random order."""
    original = definitions_of(subject)
    sites = list(_sites(subject, original))
    changes = [(number, *change) for number, (_, node) in enumerate(sites) for change in _changes(node)]
    for number, kind, replacement in random.sample(changes, len(changes)):
        definitions, (part, node) = copy.deepcopy(original), sites[number]
        replacer = _Replacer(list(_sites(subject, definitions))[number][1], copy.deepcopy(replacement))
        text = f"line {node.lineno}: {ast.unparse(node)} -> {ast.unparse(replacement)}"
        yield Mutant(kind, part, text, [[replacer.visit(tree) for tree in trees] for trees in definitions])


def _module(name):
    return importlib.import_module(name)


class _Replacer(ast.NodeTransformer):
    def __init__(self, old, new):
        self.old, self.new = old, new

    def visit(self, node):
        return self.new if node is self.old else self.generic_visit(node)


def _sites(subject, definitions):
    """The expressions in the bodies of functions, and in `dtypes`; but none in a message."""
    for position, trees in enumerate(definitions):
        for tree in trees:
            for member in tree.body if isinstance(tree, ast.ClassDef) else [tree]:
                if isinstance(member, ast.FunctionDef):
                    is_kernel = member is tree and (position > 0 or subject.is_users)
                    is_gradient = member is tree or member.name in ("grad", "derivative")
                    part = "kernel" if is_kernel else "gradient" if is_gradient else "rule"
                    yield from ((part, node) for statement in member.body for node in _expressions(statement))
                elif ast.unparse(member).startswith("dtypes ="):
                    yield from (("rule", node) for node in _expressions(member))


def _expressions(node):
    if not isinstance(node, ast.JoinedStr):
        yield from [node] * isinstance(node, ast.expr)
        for child in ast.iter_child_nodes(node):
            yield from _expressions(child)


def _changes(node):
    """Each kind of fault that suits an expression, with what it becomes."""
    match node:
        case ast.Constant(bool(value)):
            yield "constant", ast.Constant(not value)
        case ast.Constant(int(value)):
            yield from (("constant", ast.Constant(value + step)) for step in (1, -1))
        case ast.Constant(float(value)):
            yield "constant", ast.Constant(value * 1.1 or 0.1)
        case ast.Constant(str(word)) | ast.Name(word) | ast.Attribute(_, word) if word in _OTHER_WORDS:
            other = _OTHER_WORDS[word]
            renamed = ast.unparse(node).replace(word, other)
            yield "bound" if word in _OPPOSITE_BOUNDS else "dtype", _parsed(renamed)
        case ast.Attribute(ast.Name("op" | "self"), "axis"):
            yield from (("axis", _parsed(axis)) for axis in ("0", "-1"))
        case ast.Compare(left, [comparison], [right]):
            for other in _COMPARISONS.get(type(comparison), ()):
                yield "comparison", ast.Compare(left, [other()], [right])
        case ast.UnaryOp(ast.USub(), operand):
            yield "sign", operand
        case ast.BinOp(left, ast.Add() | ast.Sub() as sign, right):
            yield "sign", ast.BinOp(left, ast.Sub() if isinstance(sign, ast.Add) else ast.Add(), right)
            yield from (("dropped term", term) for term in (left, right))
        case ast.BinOp(left, ast.Mult() | ast.BitAnd() | ast.BitOr(), right):
            yield from (("dropped term", term) for term in (left, right))
        case ast.BinOp(left, ast.Div() | ast.FloorDiv()):
            yield "dropped term", left
        case ast.Call(ast.Attribute(array, "astype")):
            yield "dtype", array
        case ast.Call(ast.Attribute(_, "clip" | "maximum" | "minimum"), [array, *_]):
            yield "bound", array


def _parsed(text):
    return ast.parse(text, mode="eval").body
