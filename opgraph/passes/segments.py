"""Makes a program's schedule: cuts its steps into segments, wherever a shape waits for what only a run can tell."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence

import attrs

from opgraph.backends.choice import Settings
from opgraph.backends.kernel import Runnable
from opgraph.ir import Program, Tensor
from opgraph.passes.lifetimes import share_blocks
from opgraph.passes.placement import Placement
from opgraph.passes.schedule import Block, Buffer, Launch, Schedule, Segment, Step, picker


def make_schedule(program: Program, settings: Settings, compile: Callable[[Program], Runnable]) -> Schedule:
    """Place the program's nodes, cut them into segments, and share out memory. `compile` is for subgraphs."""
    placed = Placement(_doubting_subgraphs(program), settings, compile)
    parts = _cut(placed.steps)
    _keep_out_of_arena(parts)
    last_part = {thing: part for part in parts for thing in _mentioned(part)}
    last_part.update(dict.fromkeys([*placed.feeds, *placed.results], parts[-1]))
    segments, done = list[Segment](), list[Buffer | Tensor]()
    for part in parts:
        # Only until a run has settled a size, or could break an assumption, are equal formulas sure to be equal sizes.
        segments.append(_segment(part, done, formulas_hold=not segments and not program.assumptions))
        done = [thing for thing in _mentioned(part) if last_part[thing] is part]
    return Schedule(program, placed.device, placed.feeds, placed.results, segments)


def _doubting_subgraphs(program: Program) -> Program:
    """In a run that breaks an assumption, only running an If, a Loop or a Scan may tell its shapes. Unsettle those."""
    if not program.assumptions:
        return program
    nodes = [attrs.evolve(node, is_settled=False) if node.op.infers_tensors else node for node in program.nodes]
    return attrs.evolve(program, nodes=tuple(nodes))


def _cut(steps: Sequence[Step]) -> list[list[Step]]:
    """Cut before a node whose rule must run again, which may ask for its inputs' values, and after it."""
    parts: list[list[Step]] = [[]]
    for step in steps:
        part = parts[-1]
        if part and (part[-1].is_unsettled or (step.is_unsettled and any(earlier.outputs for earlier in part))):
            parts.append([])
        parts[-1].append(step)
    return parts


def _keep_out_of_arena(parts: Sequence[Sequence[Step]]) -> None:
    """Segments take turns with the arena, so a buffer that outlives its segment gets an array of its own."""
    made_in = {buffer: part for part in parts for step in part for buffer in step.outputs}
    for part in parts:
        for step in part:
            for buffer in step.buffers:
                owner, is_measured = buffer.base or buffer, step.is_unsettled and buffer in step.outputs
                if owner.storage == "arena" and (is_measured or made_in[owner] is not part):
                    owner.storage = "run"
    for buffer in made_in:
        buffer.storage = (buffer.base or buffer).storage


def _mentioned(steps: Sequence[Step]) -> set[Buffer | Tensor]:
    buffers = {each for step in steps for buffer in step.buffers for each in (buffer, buffer.base) if each}
    tensors = {tensor for step in steps if step.node for tensor in (*step.node.inputs, *step.node.outputs) if tensor}
    return {*buffers, *tensors, *(buffer.tensor for buffer in buffers)}


def _segment(steps: Sequence[Step], done: Sequence[Buffer | Tensor], formulas_hold: bool) -> Segment:
    """`done` is what the segment before was the last to mention."""
    share_blocks(steps)
    # Buffers of one type in one block are one array, which resize need make only once.
    alike: dict[Hashable, Buffer] = {}
    listed = {
        buffer: alike.setdefault((buffer.block, buffer.tensor.type), buffer)
        if formulas_hold and buffer.block and not buffer.tensor.is_known
        else buffer
        for step in steps
        for buffer in step.buffers
    }
    buffers = list(dict.fromkeys(listed.values()))
    numbers: dict[Buffer | None, int] = {buffer: number for number, buffer in enumerate((*buffers, None))}
    numbers.update({buffer: numbers[same] for buffer, same in listed.items()})

    scratch = {buffer.device: Block(buffer.device) for buffer in buffers}
    launches = [_launch(step, numbers, scratch[step.outputs[0].device]) for step in steps if step.kernels]
    users: list[list[int]] = [[] for _ in buffers]
    for number, launch in enumerate(launches):
        for buffer in launch.step.buffers:
            users[numbers[buffer]].append(number)

    last = steps[-1].node if steps[-1].is_unsettled else None
    ruled = {*last.inputs, *last.outputs} if last else set()
    ruled.update(
        b.tensor for b in buffers if b.tensor.type.shape is None or (b.storage == "sizes" and not b.tensor.is_known)
    )
    return Segment(
        steps=steps,
        launches=launches,
        buffers=[*buffers, None],
        users=users,
        blocks=[*dict.fromkeys(buffer.block for buffer in buffers if buffer.block), *scratch.values()],
        made=[(numbers[buffer], buffer) for step in steps for buffer in step.outputs if buffer.storage == "run"],
        expired=[thing for thing in done if isinstance(thing, Buffer) and thing.storage == "run"],
        no_longer_read={thing for thing in done if isinstance(thing, Tensor)},
        by_rule=[step for step in steps if step.action == "rule"],
        unsettled=last,
        without_formula=list(dict.fromkeys(b.tensor for b in buffers if b.tensor in ruled and b.tensor.data is None)),
    )


def _launch(step: Step, numbers: Mapping[Buffer | None, int], scratch: Block) -> Launch:
    assert step.kernels
    operands = (*step.inputs, *step.outputs)
    constants = [b for b in step.buffers if b.storage == "constant" and b.tensor.data is not None]
    return Launch(
        step=step,
        kernels=step.kernels,
        arity=len(step.inputs),
        pick=picker([numbers[buffer] for buffer in operands]),
        pick_varying=picker([numbers[buffer] for buffer in step.buffers if buffer not in constants]),
        kind=step.twin or step,
        has_constants=bool(constants),
        late=[(position, buffer) for position, buffer in enumerate(operands) if buffer and buffer.storage == "run"],
        scratch=scratch,
    )
