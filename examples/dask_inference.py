"""Batch inference on a local Dask cluster, with an operator that exists only in this script.

The executable goes to each worker once, with the operator and its kernel inside. A task carries only its batch.
It needs `pip install "dask[distributed]"`.
"""

import numpy as np
from dask.distributed import Client, LocalCluster, get_worker

import opgraph as og

FEATURES, CLASSES = 64, 10


def build_model(rng: np.random.Generator) -> og.Executable:
    # Defined inside a function, so that no worker can import it.
    @og.register_op("TopGap")
    class TopGap(og.Primitive):
        """Distance between the two largest entries of each row."""

        def infer_shape(self, ctx, x):
            ctx.require(x.shape[-1] >= 2, "needs two entries in a row")
            return x.shape[:-1]

    @og.register_kernel("TopGap")
    def top_gap(xp, op, x):
        ordered = xp.sort(x, axis=-1)
        return ordered[..., -1] - ordered[..., -2]

    g = og.Graph()
    scores = g.input("x", "float32", ("N", FEATURES)) @ rng.standard_normal((FEATURES, CLASSES), "float32")
    g.output(label=g.apply("ArgMax", scores, axis=1, keepdims=0), margin=TopGap()(g.apply("Softmax", scores)))
    return og.compile(g, threads=1)  # the cluster is what uses the cores


def predict(batch: np.ndarray, model: og.Executable) -> tuple[dict[str, np.ndarray], str]:
    return model.run({"x": batch}), get_worker().address


def main() -> None:
    rng = np.random.default_rng(0)
    model = build_model(rng)
    batches = [rng.standard_normal((rows, FEATURES), "float32") for rows in rng.integers(20, 60, size=16)]

    # Even without a dashboard the scheduler serves a few pages, which stay on the loopback interface too.
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, Client(cluster) as client:
        on_workers = client.scatter(model, broadcast=True, hash=False)
        answers = client.gather(client.map(predict, client.scatter(batches), model=on_workers))

    results, workers = zip(*answers)
    expected = model.run({"x": np.concatenate(batches)})
    for name, values in expected.items():
        np.testing.assert_allclose(np.concatenate([result[name] for result in results]), values, atol=1e-5)
    print(f"{len(batches)} batches on {len(set(workers))} workers agree with one run in this process")
    print(f"{np.sum(expected['margin'] < 0.1)} of {len(expected['margin'])} rows are close calls")


if __name__ == "__main__":
    main()
