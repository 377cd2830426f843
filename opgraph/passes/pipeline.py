"""The passes that `compile` runs, in their order."""

from __future__ import annotations

import contextvars
from collections import Counter
from collections.abc import Callable, Sequence

from opgraph import ops
from opgraph.backends.choice import Settings, kernels_for
from opgraph.backends.device import find_device
from opgraph.errors import UnsupportedError, printable
from opgraph.infer import Primitive
from opgraph.infer.foreign import Foreign
from opgraph.ir import Program
from opgraph.ops.building_blocks.pullback import all_nodes
from opgraph.passes.activations import recognise_activations
from opgraph.passes.attention import recognise_attention
from opgraph.passes.batch_norm import fold_batch_norm
from opgraph.passes.fold import fold_constants
from opgraph.passes.fuse import fuse_elementwise
from opgraph.passes.halves import widen_halves
from opgraph.passes.inline import inline_expansions
from opgraph.passes.layout import keep_channels_last
from opgraph.passes.moves import simplify_moves, uncover_transposes
from opgraph.passes.nest import nest_chains
from opgraph.passes.norms import absorb_residuals, recognise_norms
from opgraph.passes.products import absorb_epilogues, make_linear
from opgraph.passes.prune import prune
from opgraph.passes.quantized import absorb_quantization, keeps_packed, spell_quantized
from opgraph.passes.redundant import remove_redundant
from opgraph.passes.rewriting import Rewriter
from opgraph.passes.target import DeviceTarget

PASSES = (
    remove_redundant,
    spell_quantized,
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
    absorb_quantization,
    widen_halves,
    simplify_moves,
    absorb_residuals,
    fuse_elementwise,
    nest_chains,
)


def lower(program: Program, settings: Settings, passes: Sequence[Callable[[Rewriter], None]] = PASSES) -> Program:
    """The program that the executor runs: with expansions inlined and, if it is `tuned`, rewritten for the device."""
    kind, target = find_device(settings.device).kind, DeviceTarget(settings)

    def keep(op: type[Primitive]) -> bool:
        return bool(kernels_for(op.op_name, kind, settings)) or (settings.tuned and keeps_packed(target, op))

    program = prune(program)
    _refuse_foreign(program)
    aside = contextvars.copy_context()  # passes build graphs, none of which must become the user's latest
    program = aside.run(inline_expansions, program, keep)
    if not settings.tuned or not ranks_hold(program):
        return program
    graph = Rewriter(program, target)
    for run_pass in passes:
        aside.run(run_pass, graph)
    return graph.program()


def _refuse_foreign(program: Program) -> None:
    """Refuse a program that needs nodes which opgraph cannot run, naming the first and counting all."""
    if foreign := [node for node in program.nodes if isinstance(node.op, Foreign)]:
        message = f"{foreign[0].label} cannot run: {foreign[0].op.why}"
        missing = (node.op for node in all_nodes(program.nodes) if isinstance(node.op, Foreign))
        # A node that only lacks the dtype of such a node's result is not itself at fault.
        counts = Counter(op.op_name for op in missing if not op.why.startswith("the dtype of an input"))
        listed = ", ".join(f"{name} ({count})" for name, count in counts.most_common())
        raise UnsupportedError(printable(message + f"\n  All that cannot run: {listed}" * (counts.total() > 1)))


def ranks_hold(program: Program) -> bool:
    """Whether the ranks are right even in a run that breaks an assumption, as the passes need.

    A Squeeze without axes takes its rank from sizes. Exporters write one on a known vector of one size, which is safe.
    """
    squeezes = (node.inputs for node in program.nodes if type(node.op) is ops.Squeeze and node.is_settled)
    return not program.assumptions or all(axes is not None or (x and x.is_known) for x, axes in squeezes)
