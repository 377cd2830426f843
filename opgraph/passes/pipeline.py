"""The passes that `compile` runs, in their order."""

from __future__ import annotations

import functools

from opgraph import ops
from opgraph.backends.choice import Settings, kernels_for
from opgraph.backends.device import find_device
from opgraph.errors import UnsupportedError, printable
from opgraph.infer.foreign import Foreign
from opgraph.ir import Node, Program
from opgraph.passes.activations import recognise_activations
from opgraph.passes.attention import recognise_attention
from opgraph.passes.batch_norm import fold_batch_norm
from opgraph.passes.epilogue import absorb_epilogues
from opgraph.passes.fold import fold_constants
from opgraph.passes.fuse import fuse_elementwise
from opgraph.passes.inline import inline_formulas
from opgraph.passes.layout import keep_channels_last
from opgraph.passes.linear import make_linear
from opgraph.passes.moves import simplify_moves, uncover_transposes
from opgraph.passes.norms import recognise_norms
from opgraph.passes.prune import prune
from opgraph.passes.rewriting import MayTouch, inputs_of
from opgraph.passes.simplify import simplify

_PASSES = (
    simplify,
    make_linear,  # before folding, which would copy the weights that are read through a Transpose
    fold_constants,
    fold_batch_norm,
    recognise_norms,
    recognise_activations,
    uncover_transposes,
    recognise_attention,
    make_linear,
    keep_channels_last,
    absorb_epilogues,
    simplify_moves,
    fuse_elementwise,
)
_CPU_ONLY = (make_linear, recognise_attention, keep_channels_last, absorb_epilogues)


def lower(program: Program, settings: Settings) -> Program:
    kind = find_device(settings.device).kind
    program = prune(program)
    for node in program.nodes:
        if isinstance(node.op, Foreign):
            raise UnsupportedError(printable(f"{node.label} cannot run: {node.op.why}"))

    def has_kernel(node: Node) -> bool:
        return bool(kernels_for(node.op.op_name, kind, settings))

    program = prune(inline_formulas(program, keep=has_kernel))
    if not settings.tuned or not _ranks_hold(program):
        return program
    may_touch = _touchable(settings)
    for run_pass in _PASSES:
        if kind == "cpu" or run_pass not in _CPU_ONLY:
            program = run_pass(program, may_touch)
    return program


def _touchable(settings: Settings) -> MayTouch:
    """The passes neither replace nor make a node whose kernel is the user's choice, or the user's own."""

    @functools.cache
    def is_ours(op_name: str) -> bool:
        return op_name not in settings.kernels and not settings.lookup(op_name).users_kernels

    return lambda node: node.is_settled and is_ours(node.op.op_name)


def _ranks_hold(program: Program) -> bool:
    """The passes trust ranks. A Squeeze without axes takes its rank from sizes, which an assumption can change."""
    for node in program.nodes if program.assumptions else ():
        if type(node.op) is ops.Squeeze and node.is_settled:
            x, *axes = inputs_of(node)
            if not axes and not x.is_known:  # exporters squeeze a size out of a vector of one
                return False
    return True
