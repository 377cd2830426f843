"""Trains a small convolutional network to read scikit-learn's 8x8 handwritten digits.

It needs `pip install scikit-learn threadpoolctl`.
"""

import argparse

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

import opgraph as og
from opgraph import ops

FILTERS = {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "conv3": (64, 32, 3, 3), "classes": (10, 64)}
EPOCHS, BATCH, RATE, MOMENTUM = 20, 32, 0.05, 0.9


def initial_weights(random: np.random.Generator) -> dict[str, np.ndarray]:
    weights = {}
    for name, shape in FILTERS.items():
        weights[name] = random.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape).astype("float32")
        weights[f"{name}_bias"] = np.zeros(shape[0], "float32")
    return weights


def network(weights: dict[str, np.ndarray]) -> og.Graph:
    """One graph for any number of images, of any size."""
    g = og.Graph()
    images, labels = g.input("images", "float32[N, 1, H, W]"), g.input("labels", "int64[N]")
    w = {name: g.input(name, array.dtype, array.shape) for name, array in weights.items()}

    def layer(x: og.Value, name: str) -> og.Value:
        return ops.Relu()(ops.Conv(pads=[1, 1, 1, 1])(x, w[name], w[f"{name}_bias"]))

    x = layer(layer(images, "conv1"), "conv2")
    x, _ = ops.MaxPoolWithArgmaxV2(kernel_size=2)(x)  # the gradient reuses the argmax
    x = ops.GlobalPool(mode="avg_exclude_padding")(layer(x, "conv3"))
    scores = ops.Gemm(transB=True)(ops.Flatten()(x), w["classes"], w["classes_bias"])
    g.output(scores=scores, loss=ops.SoftmaxCrossEntropyLoss()(scores, labels))
    return g


class Trainer:
    """Gradient descent with momentum, which updates the weights in place."""

    def __init__(self, weights: dict[str, np.ndarray], threads: int | None = None) -> None:
        self.weights = weights
        self.velocity = {name: np.zeros_like(array) for name, array in weights.items()}
        self.gradients = og.compile(og.grad(network(weights), of="loss", wrt=list(weights)), threads=threads)

    def step(self, images: np.ndarray, labels: np.ndarray, rate: float) -> float:
        out = self.gradients.run({"images": images, "labels": labels, **self.weights})
        for name, velocity in self.velocity.items():
            velocity *= MOMENTUM
            velocity += out[f"grad_{name}"]
            self.weights[name] -= rate * velocity
        return float(out["loss"])


def train(images: np.ndarray, labels: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(seed)
    trainer = Trainer(initial_weights(random))
    for epoch in track(range(EPOCHS), "Training"):
        rate = RATE * (1 - epoch / EPOCHS)
        for batch in np.array_split(random.permutation(len(images)), len(images) // BATCH):
            trainer.step(images[batch], labels[batch], rate)
    return trainer.weights


def accuracy(weights: dict[str, np.ndarray], images: np.ndarray, labels: np.ndarray) -> float:
    scores = og.compile(network(weights)).run({"images": images, "labels": labels, **weights})["scores"]
    return float(np.mean(scores.argmax(axis=1) == labels))


def digits() -> list[np.ndarray]:
    """Images to train on, images held out, and the labels of each."""
    data = load_digits()
    images = (data.images[:, None] / 8 - 1).astype("float32")  # from 0..16
    return train_test_split(images, data.target, test_size=0.25, stratify=data.target, random_state=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="for the first weights and the order of the images")
    seed = abs(parser.parse_args().seed)
    images, held_out_images, labels, held_out_labels = digits()
    with threadpool_limits(1):  # on matrices this small, the threads of NumPy's BLAS mostly wait for each other
        weights = train(images, labels, seed)
    share = accuracy(weights, held_out_images, held_out_labels)
    print(f"{share:.1%} of {len(held_out_images)} held-out images are read correctly")


if __name__ == "__main__":
    main()
