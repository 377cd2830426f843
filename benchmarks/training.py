"""A training step of the network in examples/train_digits.py, in float32, beside the same in PyTorch eager.

    python benchmarks/training.py [--batch 32 256] [--threads 2 1] [--rounds 7]

A step is the forward pass, the gradients, and the update with momentum.
"""

import argparse
import runpy
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from timing import processor, race
from torch.nn import functional

TOLERANCE = 1e-3
RATE = 1e-3  # low, so that the many timed steps do not fit their one batch and leave only denormal gradients

example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_digits.py"))


class TorchTrainer:
    def __init__(self, weights):
        self.weights = {name: torch.tensor(array, requires_grad=True) for name, array in weights.items()}
        self.optimizer = torch.optim.SGD(self.weights.values(), lr=RATE, momentum=example["MOMENTUM"])

    def step(self, images, labels):
        def layer(x, name):
            return functional.conv2d(x, self.weights[name], self.weights[f"{name}_bias"], padding=1).relu()

        x = functional.max_pool2d(layer(layer(torch.from_numpy(images), "conv1"), "conv2"), 2)
        x = layer(x, "conv3").mean((2, 3))
        scores = functional.linear(x, self.weights["classes"], self.weights["classes_bias"])
        loss = functional.cross_entropy(scores, torch.from_numpy(labels))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


def require_agreement(contenders, ours, theirs, first):
    """The losses, and how far each weight has moved, over two steps: the second has momentum."""
    for _ in range(2):
        loss, wanted = (step() for step in contenders.values())
        assert abs(loss - wanted) <= TOLERANCE * wanted, f"the loss is {loss}, and {wanted} in PyTorch"
    for name, array in first.items():
        wanted = theirs.weights[name].detach().numpy()
        error = np.linalg.norm(ours.weights[name] - wanted) / np.linalg.norm(wanted - array)
        assert error <= TOLERANCE, f"the update of {name} differs from PyTorch's by {error:.1e}"


def measure(images, labels, threads, rounds):
    first = example["initial_weights"](np.random.default_rng(0))
    ours = example["Trainer"]({name: array.copy() for name, array in first.items()}, threads)
    theirs = TorchTrainer(first)
    contenders = {"opgraph": lambda: ours.step(images, labels, RATE), "PyTorch": lambda: theirs.step(images, labels)}
    torch.set_num_threads(threads)
    with threadpool_limits(threads):  # some of opgraph's products are NumPy's
        require_agreement(contenders, ours, theirs, first)
        return race(contenders, rounds, seconds=0.3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, nargs="+", default=[example["BATCH"], 256])
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 1])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    images, _, labels, _ = example["digits"]()
    if min(*arguments.batch, *arguments.threads, arguments.rounds) < 1 or max(arguments.batch) > len(images):
        parser.error(f"each number must be at least 1, and a batch at most {len(images)}")
    print(f"{processor()}\n")
    print("| Batch | Threads | opgraph | PyTorch | Against PyTorch |")
    print("|" + " ---: |" * 5)
    for batch in arguments.batch:
        for threads in arguments.threads:
            ours, theirs = measure(images[:batch], labels[:batch], threads, arguments.rounds).values()
            cells = f"{ours * 1e3:.2f} ms | {theirs * 1e3:.2f} ms | {theirs / ours:.2f}x"
            print(f"| {batch} | {threads} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
