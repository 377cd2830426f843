"""Finds the requirements that a saved file must state, since inferring its nodes again would not give them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from opgraph import dims
from opgraph.builder import Graph
from opgraph.builder.copier import Copier
from opgraph.builder.draft import Draft
from opgraph.ir import Node, Requirement, Tensor
from opgraph.onnx.notes import Stated


def stated_by_user(draft: Draft, names: Mapping[Tensor, str]) -> list[Stated]:
    """Return the user's requirements. `names` has each tensor's name in the file."""
    return [
        _stated(draft, names, requirement, draft.stated_at.get(requirement.condition, 0))
        for requirement in draft.knowledge.requirements
        if requirement.node is None
    ]


def needed_by_nodes(graph: Graph, names: Mapping[Tensor, str], expanded: Mapping[Node, str | None]) -> list[Stated]:
    """Return the requirements that no rule gives, and those of the nodes that may load as their expansions.

    `expanded` has those nodes, each with the operator that it loads as if that is registered.
    """
    draft = graph.draft
    listed = [requirement for requirement in draft.knowledge.requirements if requirement.node is not None]
    if not listed:
        return []
    ruleless = set(_without_a_rule(graph, listed))
    places = {node.name: position for position, node in enumerate(draft.nodes)}
    known_from = {symbol: position for position, node in enumerate(draft.nodes, 1) for symbol in node.unknowns}
    needs = []
    for requirement in listed:
        owner = str(requirement.node)
        while owner and owner not in places:  # the nodes of an expansion are named `node/inner`
            owner = owner.rpartition("/")[0]
        node = draft.nodes[places[owner]] if owner else None
        if requirement in ruleless or node in expanded:
            position = max(places.get(owner, 0), *(known_from.get(name, 0) for name in requirement.condition.symbols))
            op = None if node is None or requirement in ruleless else expanded[node]
            needs.append((position, _stated(draft, names, requirement, position, op)))
    return [stated for _, stated in sorted(needs, key=lambda need: need[0])]


def _without_a_rule(graph: Graph, requirements: list[Requirement]) -> Iterator[Requirement]:
    """Yield those that the importer added, or that a node left behind when it was replaced."""
    copier = Copier(graph)
    copier.copy_inputs()
    for node in copier.nodes():
        copier.copy(node)
    knowledge = copier.draft.knowledge
    for requirement in requirements:
        known = knowledge.mark()
        copier.keep_demands([requirement])
        if knowledge.mark() != known:
            yield requirement


def _stated(
    draft: Draft, names: Mapping[Tensor, str], requirement: Requirement, position: int, op: str | None = None
) -> Stated:
    places = {}
    for symbol in sorted(requirement.condition.symbols):
        tensor, axis = draft.sources.get(dims.symbol(symbol), (None, 0))
        if tensor is not None and tensor in names:
            places[symbol] = names[tensor], axis
    after = names[draft.nodes[position - 1].outputs[0]] if position else None
    return Stated(str(requirement.condition), requirement.why, after, places, requirement.node, op)
