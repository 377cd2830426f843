"""Ports an operator to `torch.library`, with its own kernel, rule and gradient, and runs PyTorch's checks on it."""

import itertools

import numpy as np
import torch

import opgraph as og

_numbers = itertools.count()


def ports(subject):
    """Those in a user's style with float inputs and one output, whose shape does not depend on data."""
    return subject.is_users and subject.name not in ("TakeRows", "RoundUp", "Positives", "Sorted")


def failures(subject, inferer, kernel):
    """Whether `opcheck` fails, and whether it or `gradcheck` does. Both need samples: one for each setting."""
    shapes, gradcheck_fails = subject.shapes[0], False
    generator = torch.Generator().manual_seed(0)
    has_gradient = "grad" in vars(inferer)
    for setting in subject.settings:
        if 0 in (setting.get("width"), setting.get("multiple")):  # the original refuses it
            continue
        sample = [3 * torch.randn(shape, dtype=torch.float64, generator=generator) for shape in shapes]
        sample = tuple(x.requires_grad_(has_gradient) for x in sample)
        ported = _port(inferer(**setting), kernel, len(sample), has_gradient)
        try:
            torch.library.opcheck(ported, (list(sample),))
        except Exception:
            return True, True
        if has_gradient and not gradcheck_fails:
            try:
                torch.autograd.gradcheck(lambda *inputs, op=ported: op(list(inputs)), sample)
            except Exception:
                gradcheck_fails = True
    return False, gradcheck_fails


def _port(op, kernel, count, has_gradient):
    name, absent = f"mutants::op{next(_numbers)}", [None] * (len(op.signature.inputs) - count)

    def graph(inputs):
        g = og.Graph()
        g.output(y=op(*(g.input(f"x{i}", "float64", tuple(map(int, x.shape))) for i, x in enumerate(inputs))))
        return g

    @torch.library.custom_op(name, mutates_args=())
    def forward(inputs: list[torch.Tensor]) -> torch.Tensor:
        with np.errstate(all="ignore"):
            return torch.from_numpy(np.array(kernel(np, op, *(x.detach().numpy() for x in inputs), *absent), order="C"))

    @forward.register_fake
    def _(inputs):
        y = graph(inputs).outputs["y"]
        return inputs[0].new_empty(y.shape, dtype=getattr(torch, y.dtype.name))

    @torch.library.custom_op(f"{name}_backward", mutates_args=())
    def backward(dy: torch.Tensor, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        g = graph(inputs)
        derived = og.grad(g, of=g.outputs["y"] * dy.detach().numpy(), wrt=list(g.inputs))
        results = og.compile(derived, tuned=False).run({f"x{i}": x.detach().numpy() for i, x in enumerate(inputs)})
        return [torch.tensor(results[f"grad_{input}"]) for input in g.inputs]

    backward.register_fake(lambda dy, inputs: [torch.empty_like(x) for x in inputs])
    if has_gradient:
        forward.register_autograd(
            lambda ctx, dy: backward(dy, list(ctx.saved_tensors)),
            setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[0]),
        )
    return forward
