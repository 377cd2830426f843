"""The inferer class of an operator, and its decorator."""

from __future__ import annotations

import functools
import inspect
import sys
import typing
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, cast, dataclass_transform

import attrs

from opgraph import registry
from opgraph.errors import InferenceError, RegistryError, suggest
from opgraph.infer import hooks
from opgraph.infer.attributes import Converter, converter_for, format_value, identity_of
from opgraph.infer.signature import DTypeTable, Signature

if TYPE_CHECKING:
    from opgraph.infer.context import Context

_RESERVED = ("name", "outputs")  # keywords of Graph.apply


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(attrs.field,))
class Primitive:
    """An operator. Its annotated class variables are its attributes: frozen, keyword-only and type-checked.

    A subclass defines `infer_shape`, whose parameters name the inputs, or `expand`, or both.
    """

    op_name: ClassVar[str]  # set by register_op
    signature: ClassVar[Signature]

    # Input -> the dtypes that it takes, or the input whose dtype it shares. An input not listed takes any.
    dtypes: ClassVar[DTypeTable] = {}
    optional_outputs: ClassVar[int] = 0  # this many trailing outputs come only when asked for with `outputs=`
    outputs_for_grad: ClassVar[int] = 0  # `grad` reads this many outputs, so og.grad asks for the optional ones too
    variadic_outputs: ClassVar[bool] = False  # the result is a tuple even when there is one output
    moves: ClassVar[tuple[str, ...]] = ()  # the outputs hold nothing but elements of these inputs, and zeros
    host_inputs: ClassVar[tuple[str, ...]] = ()  # kernels get these as NumPy arrays on every device
    infers_tensors: ClassVar[bool] = False  # infer_shape gives a whole Tensor for each output: dtype and values too
    foldable: ClassVar[bool] = True  # it may run ahead of time on constants; not so if it is random

    def infer_shape(self, ctx: Context, *inputs: Any, **_: Any) -> Any:
        """The output's shape, or a shape for each output. None stands for an unknown rank."""
        raise NotImplementedError

    def infer_type(self, ctx: Context, *inputs: Any, **_: Any) -> Any:
        """The output's dtype, or a tuple with one for each output. By default, the first input's."""
        return inputs[0].dtype

    def infer_values(self, ctx: Context, *inputs: Any, **_: Any) -> Any:
        """The elements of a small output as formulas, row-major (a sequence for each, if several), or None."""
        return None

    def expand(self, g: Any, *inputs: Any, **_: Any) -> Any:
        """The operator written in other operators, built in the graph `g`: a value, or a tuple of them."""
        raise NotImplementedError

    def grad(self, g: Any, dy: Any, y: Any, /, *inputs: Any, **_: Any) -> Any:
        """The gradient for each input, built in the graph `g` from the output `y` and its gradient `dy`.

        Those two are tuples if the operator can have several outputs. None is a gradient of zero, and
        NotImplemented one that is lacking. A gradient of a broadcast shape is summed to its input's.
        """
        raise NotImplementedError

    def __init_subclass__(cls) -> None:
        for name in inspect.get_annotations(cls):
            if name in _RESERVED or (name != "dtypes" and name in vars(Primitive) and callable(vars(Primitive)[name])):
                raise RegistryError(f"{cls.__name__} cannot have an attribute called {name!r}: opgraph uses that name")
        cls.op_name = cls.__name__
        attrs.define(cls, frozen=True, kw_only=True, slots=False, init=False, eq=False, repr=False, auto_attribs=True)

    def __init__(self, /, *positional: Any, **attributes: Any) -> None:
        converters, required = _attributes_of(cast(Any, type(self)))
        if positional:
            raise InferenceError(f"{self.op_name} takes attributes by keyword, then inputs: {self.op_name}(...)(x)")
        for name, value in attributes.items():
            if name not in converters:
                inputs = self.signature.names if hasattr(self, "signature") else []
                hint = suggest(name, [*converters, *inputs]) or f"; it has {', '.join(converters) or 'none'}"
                if name in inputs:
                    hint = f"; that is an input, as in {self.op_name}(...)(..., {name}=...)"
                raise InferenceError(f"{self.op_name} has no attribute {name!r}{hint}")
            try:
                attributes[name] = converters[name].convert(value)
            except ValueError as error:
                hint = str(error) if str(error).startswith(";") else ""
                raise InferenceError(
                    f"{self.op_name}: {name} must be {converters[name].wanted}, not {value!r}{hint}"
                ) from None
        for name in required:
            if name not in attributes:
                raise InferenceError(f"{self.op_name} needs the attribute {name}")
        try:
            self.__attrs_init__(**attributes)  # type: ignore[attr-defined]
        except (InferenceError, ValueError, TypeError) as error:  # from validators and __attrs_post_init__
            raise InferenceError(f"{self.op_name}: {error.args[0] if error.args else error}") from error
        vars(self)["_given"] = tuple(attributes)  # check_op draws the others
        set_identity(self)

    if TYPE_CHECKING:

        @property
        def identity(self) -> Hashable:
            """Equal for operators of one class with the same attributes."""

    def __call__(self, /, *inputs: Any, outputs: int | None = None, **named: Any) -> Any:
        """Add a node if the inputs are values or sizes of a graph; run at once if they are arrays."""
        return hooks.call(self, in_order(self, inputs, named) if named else inputs, outputs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Primitive) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def __reduce__(self) -> tuple[Any, ...]:
        return hooks.reduce(self)

    def __copy__(self) -> Self:
        return self  # it is frozen

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"{self.op_name}({', '.join(self.format_attributes())})"

    def format_attributes(self) -> list[str]:
        """`name=value` for each attribute that is not at its default."""
        values = ((field, getattr(self, field.name)) for field in attrs.fields(cast(Any, type(self))))
        return [
            f"{field.name}={format_value(value)}"
            for field, value in values
            if format_value(value) != format_value(field.default) and not (value is not None and value is field.default)
        ]


def defines(op: Primitive | type[Primitive], method: str) -> bool:
    """Whether the operator has a method of its own by that name."""
    return getattr(op if isinstance(op, type) else type(op), method) is not getattr(Primitive, method)


def signature_of(op: Primitive | type[Primitive]) -> Signature:
    inferer = op if isinstance(op, type) else type(op)
    if "signature" not in vars(inferer):
        raise RegistryError(f"{inferer.__name__} is not registered; decorate it with @og.register_op(name)")
    return inferer.signature


def in_order(op: Primitive, positional: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
    """The inputs as one tuple in the order of the rule's parameters, with None for those that are left out."""
    signature, inputs = signature_of(op), list(positional)
    places = {input.name: index for index, input in enumerate(signature.inputs) if not input.variadic}
    for name, value in named.items():
        if name not in places:
            if name in attrs.fields_dict(cast(Any, type(op))):
                raise InferenceError(f"{op.op_name}: {name} is an attribute, so write {op.op_name}({name}=...)(inputs)")
            hint = suggest(name, places) or f"; it takes the inputs ({signature})"
            raise InferenceError(f"{op.op_name} has no input to be given as {name!r}{hint}")
        if places[name] < len(positional):
            raise InferenceError(f"{op.op_name} got the input {name} twice, by position and by name")
        inputs += [None] * (places[name] + 1 - len(inputs))
        inputs[places[name]] = value
    return tuple(inputs)


def set_identity(op: Primitive) -> None:
    converters, _ = _attributes_of(cast(Any, type(op)))
    vars(op)["identity"] = (type(op), *[identity_of(getattr(op, name)) for name in converters])


def resolve_annotations(cls: type[Any]) -> dict[str, Any]:
    """Each attribute's type. The class keeps them, since it may be pickled away from the module that they refer to."""

    def annotation(field: attrs.Attribute[Any]) -> Any:
        if not isinstance(field.type, str):
            return field.type
        owner = next(base for base in cls.__mro__ if field.name in inspect.get_annotations(base))
        holder = type("Holder", (), {"__annotations__": {"it": field.type}})
        try:
            return typing.get_type_hints(holder, vars(sys.modules[owner.__module__]), include_extras=True)["it"]
        except (NameError, KeyError):  # a type that is imported only for the type checker
            return Any

    if "_annotations" not in vars(cls):
        cls._annotations = {f.name: Any if f.converter else annotation(f) for f in attrs.fields(cls) if f.init}
    annotations: dict[str, Any] = cls._annotations
    return annotations


@functools.lru_cache(maxsize=1024)
def _attributes_of(cls: type[Any]) -> tuple[dict[str, Converter], list[str]]:
    """Each attribute's converter, and the names of those with no default."""
    converters = {name: converter_for(annotation) for name, annotation in resolve_annotations(cls).items()}
    return converters, [field.name for field in attrs.fields(cls) if field.init and field.default is attrs.NOTHING]


_Inferer = TypeVar("_Inferer", bound=type[Primitive])


def register_op(name: str) -> Callable[[_Inferer], _Inferer]:
    """Register a `Primitive` subclass under a name. Defining the same class again replaces it."""
    if not isinstance(name, str) or not name:
        raise RegistryError('register_op takes the name of the operator: @register_op("MyOp")')

    def register(inferer: _Inferer) -> _Inferer:
        if not (isinstance(inferer, type) and issubclass(inferer, Primitive)):
            raise RegistryError(f"the operator {name!r} must be a subclass of og.Primitive, not {inferer!r}")
        if not defines(inferer, "infer_shape") and not defines(inferer, "expand"):
            raise RegistryError(f"the operator {name!r} must define infer_shape, or expand")
        rule = inferer.infer_shape if defines(inferer, "infer_shape") else inferer.expand
        signature = Signature.read(rule, inferer.dtypes)
        registry.add_op(name, inferer)
        inferer.op_name, inferer.signature = name, signature
        return inferer

    return register
