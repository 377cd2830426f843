"""What a saved graph needs, beyond ONNX's own fields, to come back whole. docs/saving.md gives the format."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from attrs.validators import deep_iterable, deep_mapping, instance_of, optional
from onnx import GraphProto, ModelProto

from opgraph import dims, dtypes, registry
from opgraph.builder.draft import Draft
from opgraph.dims import Size
from opgraph.dims.condition import map_sizes
from opgraph.dims.expr import substitute
from opgraph.errors import InferenceError, ModelError, UnsupportedError
from opgraph.ir import Tensor
from opgraph.ir.types import split_type
from opgraph.onnx.naming import OWN_DOMAIN
from opgraph.onnx.repeats import by_name
from opgraph.onnx.steps import Step

FORMAT_VERSION = 1
NEEDS_KEY = f"{OWN_DOMAIN}.needs"  # of the metadata that lists what nodes require
OWN_GRADIENT_KEY = f"{OWN_DOMAIN}.own_gradient"  # of a function whose nodes do not give its operator's gradient
ANY_RANK = f"{OWN_DOMAIN}:any rank"  # the doc_string of an input that is declared with a rank only for ONNX's sake

_TEXT = instance_of(str)
_LIST = deep_iterable(_TEXT, instance_of(list))
_TABLE = deep_mapping(_TEXT, _TEXT, instance_of(dict))


def _places(table: Any) -> dict[str, tuple[str, int]]:
    return {symbol: (str(name), int(axis)) for symbol, (name, axis) in dict(table).items()}


def _axes(pairs: Any) -> list[tuple[str, int]]:
    return sorted((str(name), int(axis)) for name, axis in pairs)


@attrs.frozen
class Stated:
    """A requirement, as the file holds it."""

    condition: str = attrs.field(validator=_TEXT)
    why: str = attrs.field(default="", validator=_TEXT)
    after: str | None = attrs.field(default=None, validator=optional(_TEXT))  # an output of the node before it
    places: dict[str, tuple[str, int]] = attrs.field(factory=dict, converter=_places)  # symbol -> value and axis
    node: str | None = attrs.field(default=None, validator=optional(_TEXT))  # that needs it; None for the user
    op: str | None = attrs.field(default=None, validator=optional(_TEXT))  # whose rule gives it, if that is registered


@attrs.define
class Notes:
    """For one graph or subgraph. Every value is called by its name in the file."""

    names: dict[str, str] = attrs.field(factory=dict, validator=_TABLE)  # where the file has another
    outputs: dict[str, str] = attrs.field(factory=dict, validator=_TABLE)  # likewise, of the outputs
    aliases: list[str] = attrs.field(factory=list, validator=_LIST)  # outputs of nodes that only rename a value
    types: dict[str, str] = attrs.field(factory=dict, validator=_TABLE)  # of a subgraph's inputs, by their own names
    captured: list[str] = attrs.field(factory=list, validator=_LIST)
    labels: list[tuple[str, int]] = attrs.field(factory=list, converter=_axes)  # by the inputs' own names
    requirements: list[Stated] = attrs.Factory(list)
    needs: list[Stated] = attrs.field(factory=list, init=False)  # under a key of their own
    fixed: dict[str, Size] = attrs.field(factory=dict, init=False)  # by the loader's option `dims`

    @classmethod
    def read(cls, owner: ModelProto | GraphProto) -> Notes | None:
        """Return the notes of a model or of a subgraph; None if opgraph did not save it."""
        ours = [(entry.key, entry.value) for entry in owner.metadata_props if entry.key in (OWN_DOMAIN, NEEDS_KEY)]
        texts = by_name(ours, "the model", "metadata entries")
        if OWN_DOMAIN not in texts:
            return None
        try:
            fields = dict(json.loads(texts[OWN_DOMAIN]))
            if (version := fields.pop("version", None)) != FORMAT_VERSION:
                raise UnsupportedError(
                    f"the model was saved in format {version!r:.20} of opgraph, and this release reads {FORMAT_VERSION}"
                )
            fields["requirements"] = [Stated(**entry) for entry in fields.get("requirements", ())]
            notes = cls(**fields)
            needs = [Stated(**entry) for entry in json.loads(texts.get(NEEDS_KEY, "[]"))]
        except (ValueError, TypeError, RecursionError, OverflowError) as error:
            raise ModelError(f"the model's metadata {OWN_DOMAIN!r} is malformed: {error.args[0]!s:.200}") from None
        notes.needs = [need for need in needs if need.op is None or registry.find(need.op) is None]
        return notes

    def write(self, owner: ModelProto | GraphProto) -> None:
        written = attrs.asdict(self, filter=lambda field, value: value is not None or field.name == "after")
        fields = {name: value for name, value in written.items() if value and name != "needs"}
        owner.metadata_props.add(key=OWN_DOMAIN, value=json.dumps({"version": FORMAT_VERSION, **fields}))
        if self.needs:
            owner.metadata_props.add(key=NEEDS_KEY, value=json.dumps(written["needs"]))

    def add_inputs(self, draft: Draft) -> list[Tensor]:
        """Declare a subgraph's inputs as they were."""
        tensors = []
        for name, text in self.types.items():
            dtype, shape = split_type(text.replace("?[", "bool["))
            tensors.append(draft.add_input(name, dtypes.UNKNOWN if text.startswith("?") else dtype, shape))
        return tensors

    def state_due(self, draft: Draft, values: Mapping[str, Tensor]) -> None:
        """State each requirement where it first stood, so that the same formulas and requirements follow."""
        for pending in (self.requirements, self.needs):
            while pending and (pending[0].after is None or pending[0].after in values):
                _state(pending.pop(0), draft, values, self.fixed)

    def unwraps(self, step: Step) -> bool:
        """Return whether a node only turns a tensor into an optional or back, and if so forget it as an alias."""
        if step.op_type not in ("Optional", "OptionalGetElement") or step.outputs[0] not in self.aliases:
            return False
        self.aliases.remove(step.outputs[0])
        return True

    def finish(self, draft: Draft, values: Mapping[str, Tensor]) -> None:
        """Undo what ONNX's rules for names made the file do."""
        for stated in (*self.requirements, *self.needs):  # another tool has removed the nodes that they came after
            _state(stated, draft, values, self.fixed)
        self._drop_aliases(draft, [values[name] for name in self.aliases if name in values])
        renamed = {name: draft.tensors.pop(name) for name in self.names if name in draft.tensors}
        for name, tensor in renamed.items():
            tensor.name = self.names[name] if self.names[name] not in draft.tensors else draft.unused_name(name)
            draft.tensors[tensor.name] = tensor
        draft.outputs = {self.outputs.get(name, name): tensor for name, tensor in draft.outputs.items()}

    @staticmethod
    def _drop_aliases(draft: Draft, aliases: Sequence[Tensor]) -> None:
        unread = set(aliases).difference(*(node.inputs for node in draft.nodes))
        dropped = [node for node in draft.nodes if node.outputs[0] in unread and node.op.op_name == "Identity"]
        originals: dict[Tensor, Any] = {node.outputs[0]: node.inputs[0] for node in dropped}
        draft.nodes[:] = [node for node in draft.nodes if node.outputs[0] not in originals]
        draft.outputs = {name: originals.get(tensor, tensor) for name, tensor in draft.outputs.items()}
        for alias in originals:
            del draft.tensors[alias.name]


def _state(stated: Stated, draft: Draft, values: Mapping[str, Tensor], fixed: Mapping[str, Size]) -> None:
    """Add a requirement. The loader's options may have changed its sizes, so each is looked up where it stood."""
    sizes = dict(fixed)
    for symbol, (name, axis) in stated.places.items():
        shape = values[name].type.shape if name in values else None
        if shape and 0 <= axis < len(shape):
            sizes[symbol] = shape[axis]
    condition = map_sizes(dims.parse_condition(stated.condition), lambda size: substitute(size, sizes))
    if stated.node is None:
        draft.require(condition, stated.why, f"{stated.condition}, as the saved model does")
        return
    has_its_sizes = getattr(condition, "symbols", set()) <= draft.knowledge.symbols  # `inputs=` may have replaced one
    if has_its_sizes and not draft.knowledge.require(condition, stated.why, stated.node):
        raise InferenceError(f"node {stated.node!r} needs {stated.condition}, which cannot hold: {stated.why}")
