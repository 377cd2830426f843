"""How each thing that an operator can declare is checked. The engine and the passes trust them all."""

from __future__ import annotations

from opgraph.errors import suggest
from opgraph.infer import Primitive
from opgraph.testing.faults import Fault

# Each public member of Primitive, and the checks that hold it to account. A test fails if one is missing here, or if
# no planted fault in it is caught by those checks.
CHECKED_BY: dict[str, tuple[str, ...]] = {
    "infer_shape": ("types",),
    "infer_type": ("types",),
    "infers_tensors": ("types",),
    "dtypes": ("types", "runs"),  # on a variant for each dtype
    "optional_outputs": ("types",),  # on each number of outputs
    "variadic_outputs": ("runs", "types"),
    "host_inputs": ("runs", "declarations"),  # on the GPU, where the other inputs are no NumPy arrays
    "infer_values": ("inferred values",),
    "moves": ("inferred values", "declarations"),
    "foldable": ("repeatable",),
    "expand": ("agreement", "reference"),  # the expansion runs as one more kernel
    "grad": ("gradient",),
    "outputs_for_grad": ("gradient",),  # on the fewest outputs
}
# The members that an operator does not declare: opgraph sets or defines them.
NOT_DECLARED = ("op_name", "signature", "format_attributes")


def check_input_names(op: Primitive) -> None:
    """Raise a Fault if a declaration names no input, which would leave it with no effect."""
    inputs = [input.name for input in op.signature.inputs]
    for declaration in ("moves", "host_inputs"):
        listed = getattr(op, declaration)  # which may be a property
        for name in [listed] if isinstance(listed, str) else listed:
            if name not in inputs:
                hint = suggest(name, inputs) or f"; its inputs are {', '.join(inputs) or 'none'}"
                raise Fault("declarations", f"{declaration} names {name!r}, which is no input{hint}")
