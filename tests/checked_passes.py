"""Lowers a program, and infers each pass's result again to hold it to the types that it claims."""

from collections import Counter

from opgraph.infer.engine import infer_node
from opgraph.infer.knowledge import Knowledge
from opgraph.passes.fuse import fuse_elementwise
from opgraph.passes.pipeline import PASSES, lower
from opgraph.passes.trust import trusting


def lower_and_check(program, settings):
    """The lowered program. The version that takes the assumptions as true is checked too."""
    for version in filter(None, (trusting(program), program)):
        checked = set(version.nodes)
        lowered = lower(version, settings, [with_check(run_pass, checked) for run_pass in PASSES])
    return lowered


def with_check(run_pass, checked):
    def run_and_check(graph):
        run_pass(graph)
        program = graph.program()
        check_types(program, checked, run_pass.__name__)
        if run_pass is not fuse_elementwise:  # the last pass leaves the counts behind
            reads = Counter([*(x for node in program.nodes for x in node.inputs), *program.outputs.values()])
            assert all(graph.readers[x] >= count for x, count in reads.items()), run_pass.__name__

    return run_and_check


def check_types(program, checked, after):
    """Each node reads only what is there by then, gives the types that it claims, and requires nothing new."""
    knowledge, there = Knowledge.of(program), set(program.inputs)
    for assumption in program.assumptions:
        knowledge.require(assumption.condition, assumption.why, None)
    before = knowledge.mark()
    for node in program.nodes:
        where = f"{node.label}, after {after}"
        assert all(x is None or x in there or x.is_known for x in node.inputs), where
        there.update(node.outputs)
        if node in checked or not node.is_settled:
            continue
        checked.add(node)
        inferred = infer_node(knowledge, node.op, node.inputs, node.name, len(node.outputs))
        assert knowledge.mark()[0] == before[0], f"{where} requires {knowledge.requirements[-1]}"
        for claimed, true in zip(node.outputs, inferred.outputs, strict=True):
            sizes = zip(claimed.type.shape, true.type.shape, strict=True)
            assert claimed.type.dtype == true.type.dtype, where
            assert all(knowledge.facts.proves(a == b) for a, b in sizes), f"{where}: {claimed} is {true.type}"
    assert all(y in there or y.is_known for y in program.outputs.values()), after
