"""An operator's inputs, read from the parameters of its rule, and the dtypes that they take."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from opgraph import dtypes
from opgraph.dtypes import DType, DTypeLike
from opgraph.errors import InferenceError, RegistryError, suggest
from opgraph.infer.operand import Operand
from opgraph.ir import Tensor

DTypeTable: TypeAlias = Mapping[str, Sequence[DTypeLike] | str]


@attrs.frozen
class Input:
    name: str
    optional: bool
    variadic: bool
    allowed: tuple[DType, ...] | None  # None takes any dtype
    group: str | None  # inputs of one group have one dtype


@attrs.frozen
class Signature:
    inputs: tuple[Input, ...]

    @classmethod
    def read(cls, rule: Callable[..., Any], table: DTypeTable) -> Signature:
        """From `rule(self, ctx, <inputs>)` and the operator's `dtypes`."""
        parameters = list(inspect.signature(rule).parameters.values())
        if len(parameters) < 2 or any(p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) for p in parameters):
            raise RegistryError(f"{rule.__qualname__} must take (self, ctx, <one parameter for each input>)")
        names = [parameter.name for parameter in parameters[2:]]
        for name, entry in table.items():
            for word in (name, entry) if isinstance(entry, str) else (name,):
                if word not in names:
                    raise RegistryError(
                        f"`dtypes` names {word!r}, which is no input of {rule.__qualname__}{suggest(word, names)}"
                    )

        def read_input(parameter: inspect.Parameter) -> Input:
            entry = table.get(parameter.name)
            group = entry if isinstance(entry, str) else None if entry is None else parameter.name
            allowed = table.get(group) if group else None
            return Input(
                parameter.name,
                optional=parameter.default is not parameter.empty,
                variadic=parameter.kind is parameter.VAR_POSITIONAL,
                allowed=None if allowed is None or isinstance(allowed, str) else tuple(map(dtypes.as_dtype, allowed)),
                group=group or (parameter.name if parameter.name in table.values() else None),
            )

        return cls(tuple(map(read_input, parameters[2:])))

    @property
    def names(self) -> list[str]:
        return [input.name for input in self.inputs]

    def input_at(self, index: int) -> Input:
        return self.inputs[min(index, len(self.inputs) - 1)]

    def check_count(self, count: int) -> None:
        if count > len(self.inputs) and not (self.inputs and self.inputs[-1].variadic):
            raise InferenceError(f"takes the inputs ({self}), but got {count}")

    def bind(self, tensors: Sequence[Tensor | None]) -> list[Operand | None]:
        """One operand for each parameter of the rule, with None for an optional input that was left out."""
        self.check_count(len(tensors))
        operands: list[Operand | None] = []
        for index, input in enumerate(self.inputs):
            if input.variadic:
                for position, tensor in enumerate(tensors[index:]):
                    if tensor is None:
                        raise InferenceError(f"the input {input.name}[{position}] is missing")
                    operands.append(Operand(f"{input.name}[{position}]", tensor))
            elif index < len(tensors) and (tensor := tensors[index]) is not None:
                operands.append(Operand(input.name, tensor))
            elif input.optional:
                operands.append(None)
            else:
                raise InferenceError(f"takes the inputs ({self}), but {input.name} is missing")
        return operands

    def check_dtypes(self, operands: Sequence[Operand | None]) -> None:
        leaders: dict[str, Operand] = {}
        for index, operand in enumerate(operands):
            input = self.input_at(index)
            if operand is None or input.group is None or operand.dtype is dtypes.UNKNOWN:
                continue
            leader = leaders.setdefault(input.group, operand)
            if leader.dtype is not operand.dtype:
                raise InferenceError(
                    f"{operand.name} is {operand.dtype} but {leader.name} is {leader.dtype}; their dtypes must match"
                )
            if leader is operand and input.allowed and operand.dtype not in input.allowed:
                raise InferenceError(
                    f"the dtype of {operand.name} must be among {dtypes.describe(input.allowed)}, not {operand.dtype}"
                )

    def __str__(self) -> str:
        return ", ".join(
            f"*{i.name}" if i.variadic else f"{i.name}=None" if i.optional else i.name for i in self.inputs
        )
