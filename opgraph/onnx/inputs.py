"""The types of a model's inputs: what the file declares, and what the user says instead."""

from __future__ import annotations

import keyword
import re
import unicodedata
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from onnx import TensorShapeProto, ValueInfoProto

from opgraph import dims
from opgraph.dims import Expr, Size
from opgraph.dims.expr import lone_atoms
from opgraph.dtypes import DType
from opgraph.errors import GraphError, ModelError, UnsupportedError, suggest
from opgraph.ir import TensorType
from opgraph.ir.types import MAX_RANK, read_shape, split_type
from opgraph.onnx.notes import ANY_RANK
from opgraph.onnx.tensors import dtype_of
from opgraph.onnx.types import tensor_type_of

_NO_NAME = ("", "?", "*", "-1", "None")  # two dims that are written so need not be equal
_FUNCTIONS = ("min", "max", "broadcast")


def declared_dtype(value: ValueInfoProto) -> DType:
    kind = value.type.WhichOneof("value")
    if kind is None:
        raise ModelError(f"the input {value.name!r} has no type")
    try:
        if kind != "tensor_type":
            raise UnsupportedError(f"its type is {kind.removesuffix('_type')}, and only tensors are supported")
        return dtype_of(value.type.tensor_type.elem_type)
    except UnsupportedError as error:
        raise UnsupportedError(f"the input {value.name!r}: {error}") from None


def as_saved(value: ValueInfoProto) -> ValueInfoProto:
    """Return an input of a saved graph as that had it. One of unknown rank was disguised, since ONNX needs a rank."""
    plain = ValueInfoProto(name=value.name, type={"tensor_type": (tensor := tensor_type_of(value))})
    if value.doc_string == ANY_RANK and not any(dim.WhichOneof("value") for dim in tensor.shape.dim):
        plain.type.tensor_type.ClearField("shape")
    return plain


class InputTypes:
    """`types` has each input's type. `texts` has the file's own words for each symbol that had to be renamed.

    `labels` has the inputs' axes whose formulas are only names in the file. Not `with_formulas`, those get symbols.
    """

    def __init__(
        self,
        values: Sequence[ValueInfoProto],
        given: Mapping[str, str],
        sizes: Mapping[str, int | str],
        is_saved: bool = False,
        with_formulas: bool = True,
    ) -> None:
        names = [value.name for value in values]
        for name in given.keys() - set(names):
            raise GraphError(f"the model has no input {name!r}{suggest(name, names) or f'; its inputs are {names}'}")
        for value in values:
            if (rank := len(value.type.tensor_type.shape.dim)) > MAX_RANK:
                raise ModelError(f"the input {value.name!r} has rank {rank}, past the limit of {MAX_RANK}")
        written = [dim.dim_param for value in values for dim in value.type.tensor_type.shape.dim]
        self.texts: dict[str, str] = {}
        texts = [text for text in dict.fromkeys(written) if text not in _NO_NAME and (with_formulas or _is_name(text))]
        self._sizes = _formulas(texts)
        self.labels = {
            (value.name, axis)
            for value in values
            for axis, dim in enumerate(value.type.tensor_type.shape.dim)
            if not is_saved and value.name not in given and dim.dim_param in self._sizes and not _is_name(dim.dim_param)
        }
        if is_saved:  # opgraph wrote these, so none is only an odd name
            self._sizes |= {text: size for text in written if (size := _formula(text, set())) is not None}
        self._taken = set(dims.symbols_of(*self._sizes.values())).union(re.findall(r"\w+", " ".join(given.values())))
        self.types = {v.name: self._given(v, given[v.name]) if v.name in given else self._declared(v) for v in values}
        if sizes:
            self._substitute(sizes)

    def _declared(self, value: ValueInfoProto) -> TensorType:
        dtype, tensor = declared_dtype(value), value.type.tensor_type
        if not tensor.HasField("shape"):
            return TensorType(dtype, None)
        return TensorType(dtype, tuple(self._size(dim, f"{value.name}_{i}") for i, dim in enumerate(tensor.shape.dim)))

    def _given(self, value: ValueInfoProto, text: str) -> TensorType:
        try:
            dtype, shape = split_type(text)
            return TensorType(dtype, read_shape(shape, lambda axis: self._new_symbol(f"{value.name}_{axis}")))
        except GraphError as error:
            raise GraphError(f"input {value.name!r}: {error}") from None

    def _size(self, dim: TensorShapeProto.Dimension, place: str) -> Size:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        text = dim.dim_param
        if text in _NO_NAME:
            return self._new_symbol(place)
        if text not in self._sizes:
            self._sizes[text] = self._new_symbol(text)
            self.texts[str(self._sizes[text])] = text
        return self._sizes[text]

    def _new_symbol(self, text: str) -> Expr:
        name = re.sub(r"^(?=\d|$)", "_", re.sub(r"\W+", "_", text[:80], flags=re.ASCII).strip("_"))
        if name in self._taken or not _is_name(name):
            name += "_"
        while name in self._taken:
            name += str(len(self._taken))
        self._taken.add(name)
        return dims.symbol(name)

    def _substitute(self, sizes: Mapping[str, int | str]) -> None:
        known = sorted(frozenset().union(*(type.symbols for type in self.types.values())))
        symbols = {text: symbol for symbol, text in self.texts.items()}
        values = {}
        for name, value in sizes.items():
            if symbols.get(name, name) not in known:
                hint = suggest(name, known) or f"; they have {', '.join(known) or 'none'}"
                raise GraphError(f"the model's inputs have no size named {name!r}{hint}")
            values[symbols.get(name, name)] = f"({dims.parse_size(str(value))})"

        def replaced(size: Size) -> Size:
            result = dims.parse_size(re.sub(r"\w+", lambda word: values.get(word[0], word[0]), str(size)))
            if isinstance(result, int) and result < 0:
                raise GraphError(f"the size {size} cannot be {result}")
            return result

        for name, type in self.types.items():
            self.types[name] = TensorType(type.dtype, type.shape and tuple(map(replaced, type.shape)))


def _is_name(text: str) -> bool:
    """Whether Python's parser reads the text as this very name, and as no function of sizes."""
    is_word = text.isidentifier() and unicodedata.is_normalized("NFKC", text)
    return is_word and not keyword.iskeyword(text) and text not in _FUNCTIONS


def _formulas(texts: Sequence[str]) -> dict[str, Size]:
    """Return the dims that are names, or formulas whose symbols a run can work out. The rest are only odd names."""
    found: dict[str, Size] = {text: dims.symbol(text) for text in texts if _is_name(text)}
    solved = set(found)
    pending = {text: size for text in texts if text not in found and (size := _formula(text, solved)) is not None}
    pending = {text: size for text, size in pending.items() if not _is_example(size, solved)}
    readers = defaultdict(list)
    for text, size in pending.items():
        for name in size.symbols:
            readers[name].append(text)
    queue = deque(pending)
    while queue:
        size = pending[text := queue.popleft()]
        unsolved = size.symbols - solved
        if len(unsolved) <= 1 and unsolved <= {atom.key for atom, _ in lone_atoms(size)}:
            found[text] = size
            solved |= unsolved
            queue.extend(reader for name in unsolved for reader in readers[name])
    return found


def _is_example(size: Expr, names: set[str]) -> bool:
    """Return whether a formula is another dim plus a number, which often holds only for the exporter's example.

    A decoder that was traced with one new token calls its mask's length `past + 1`, yet takes any number of them.
    """
    [name, *others] = size.symbols
    return not others and name in names and isinstance(offset := size - dims.symbol(name), int) and offset > 0


def _formula(text: str, names: set[str]) -> Expr | None:
    try:
        size = dims.parse_size(text)
    except GraphError:
        return None
    if not isinstance(size, Expr) or not all(map(_is_name, size.symbols)) or "#" in text:
        return None
    is_hyphenated = re.fullmatch(r"\w+(-\w+)+", text) and not size.symbols <= names  # as in "batch-size"
    return None if is_hyphenated else size
