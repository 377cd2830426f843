"""The operators that the mutation benchmark plants faults in, each with a reference that was written apart from it."""

import math
from collections.abc import Callable

import attrs
import numpy as np

USER = "mutants.user_ops"
UNARY = [[(3, 5)], [(2, 3, 4)], [(48,)], [(4, 1)], [(2, 2)], [(0, 3)], [(3, 0)], [()]]
BINARY = [[(3, 5), (3, 5)], [(2, 1, 4), (3, 1)], [(48,), ()], [(3,), (4,)], [(0, 3), (3,)]]
AXES = [{}, {"axis": 0}, {"axis": -2}]


@attrs.frozen
class Subject:
    """`shapes` and `settings` decide whether a mutant behaves otherwise. `check_op` never sees them."""

    name: str
    sources: list[tuple[str, list[str]]]  # modules, and their definitions to mutate. The last of all is the kernel
    reference: Callable
    settings: list[dict]
    shapes: list[list]  # of the inputs. A list is an index input's values

    @property
    def is_users(self):
        return self.sources[0][0] == USER


def users(name, kernel, reference, settings=({},), shapes=UNARY):
    return Subject(name, [(USER, [name, kernel])], reference, list(settings), shapes)


def built_in(family, rules, kernels, reference, settings=({},), shapes=UNARY):
    sources = [(f"opgraph.ops.{family}", rules.split()), (f"opgraph.backends.array.{family}", kernels.split())]
    return Subject(rules.split()[-1], sources, reference, list(settings), shapes)


def wide(x):
    return x.astype(np.float64)


def logistic(x):
    return np.exp(-np.logaddexp(0, -wide(x)))


def gated(x, gate):
    """x times a gate, which shuts out even -inf."""
    return np.where(gate == 0, 0, wide(x) * gate)


def gelu(x, approximate):
    if approximate == "tanh":
        return gated(x, 0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * (wide(x) + 0.044715 * wide(x) ** 3)))
    return gated(x, 0.5 * np.vectorize(math.erfc, otypes=[float])(-wide(x) / math.sqrt(2)))


def log_softmax(x, axis):
    shifted = wide(x) - wide(x).max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def lp_normalization(x, axis, p):
    norm = np.linalg.norm(wide(x), p, axis, keepdims=True)
    return np.where(norm == 0, 0, wide(x) / norm)


def lrn(x, size, alpha, beta, bias):
    windows = [wide(x[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1]) for c in range(x.shape[1])]
    return wide(x) / (bias + alpha / size * np.stack([(part**2).sum(1) for part in windows], 1)) ** beta


def depth_to_space(x, blocksize, mode):
    depth = x.shape[1] // blocksize**2
    y = np.empty((len(x), depth, x.shape[2] * blocksize, x.shape[3] * blocksize), x.dtype)
    for place, (row, column) in enumerate(np.ndindex(blocksize, blocksize)):
        channels = x[:, place * depth : (place + 1) * depth] if mode == "DCR" else x[:, place :: blocksize**2]
        y[:, :, row::blocksize, column::blocksize] = channels
    return y


def clip(x, low=None, high=None):
    raised = x if low is None else np.where((x < low) | (low != low), low, x)
    return (raised if high is None else np.where((raised > high) | (high != high), high, raised)).reshape(x.shape)


def huber(a, b, delta):
    inside = np.minimum(np.abs(wide(a) - b), delta)
    return inside * (np.abs(wide(a) - b) - inside / 2)


def rms_norm(x, weight=None, *, eps):
    root = np.sqrt(np.linalg.norm(wide(x), axis=-1, keepdims=True) ** 2 / x.shape[-1] + eps)
    return x / root * (1 if weight is None else weight)


def block_mean(x, width):
    return sum(wide(x)[..., start : x.shape[-1] - x.shape[-1] % width : width] for start in range(width)) / width


def in_order(x, descending):
    order = np.lexsort([-x if descending else x])
    return np.take_along_axis(x, order, -1), order


ALPHAS = [{}, {"alpha": 0.5}, {"alpha": 2.0}, {"alpha": -0.5}, {"alpha": 0.0}]
SUBJECTS = [
    users("Norm", "norm", lambda x, axis: np.linalg.norm(wide(x), axis=axis), AXES),
    users("Peak", "peak", np.amax, [*AXES, {"axis": 0, "keepdims": True}]),
    users("Hypot", "hypot", lambda a, b: np.abs(np.vectorize(complex, otypes=[complex])(a, b)), shapes=BINARY),
    users("CappedRelu", "capped_relu", lambda x, cap: np.clip(x, 0, cap), [{}, {"cap": 1.5}]),
    users("SoftRamp", "soft_ramp", lambda x, beta: np.logaddexp(0, wide(x) * beta) / beta, [{}, {"beta": 3.0}]),
    users("TanhGelu", "tanh_gelu", lambda x: wide(x) * logistic(1.5957691216 * (wide(x) + 0.044715 * wide(x) ** 3))),
    users(
        "RmsNorm", "rms_norm", rms_norm, [{}, {"eps": 0.1}], [[(3, 5), (5,)], [(3, 5), (4,)], [(2, 2), (2, 2)], *UNARY]
    ),
    users("LogSumExp", "log_sum_exp", lambda x, axis: np.logaddexp.reduce(wide(x), axis), AXES),
    users("Huber", "huber", huber, [{}, {"delta": 2.5}], BINARY),
    users("TopGap", "top_gap", lambda x, axis: np.diff(np.sort(x, axis), axis=axis).take(-1, axis), AXES),
    users("Steps", "steps", lambda x: np.diff(x)),
    users("BlockMean", "block_mean", block_mean, [{}, {"width": 3}, {"width": 1}, {"width": 0}]),
    users(
        "TakeRows",
        "take_rows",
        lambda x, indices: x[indices],
        shapes=[[(3, 5), [2, 0, 2]], [(4,), [[1], [3]]], [(), [0]]],
    ),
    users(
        "Dense",
        "dense",
        lambda x, w, bias=None, *, gain: gain * np.einsum("nk,mk->nm", wide(x), w) + (0 if bias is None else bias),
        [{}, {"gain": 3.0}],
        [[(3, 5), (4, 5), (4,)], [(3, 5), (4, 5)], [(3, 5), (4, 2)], [(3, 5), (4, 5), (3,)], [(5,), (4, 5)]],
    ),
    users(
        "RoundUp",
        "round_up",
        lambda x, multiple: np.where(x % multiple, (x // multiple + 1) * multiple, x),
        [{}, {"multiple": 1}, {"multiple": 8}, {"multiple": 0}],
    ),
    users("Positives", "positives", lambda x: (np.extract(x > 0, x), np.arange(x.size)[x.ravel() > 0])),
    users(
        "Variance",
        "variance",
        lambda x, axis, unbiased: wide(x).var(axis, ddof=int(unbiased)),
        [*AXES, {"unbiased": False}],
    ),
    users("Decay", "decay", lambda w: -1e-7 * wide(w) * (1 + wide(w) ** 2 / 10)),
    users("Sorted", "sorted_", in_order, [{}, {"descending": True}]),
    built_in("activations", "Sigmoid", "logistic sigmoid", logistic),
    built_in("activations", "Softplus", "_softplus softplus", lambda x: np.logaddexp(0, wide(x))),
    built_in("activations", "Softsign", "softsign", lambda x: np.sign(x) / (1 + 1 / np.abs(wide(x)))),
    built_in("activations", "Mish", "mish", lambda x: gated(x, np.tanh(np.logaddexp(0, wide(x))))),
    built_in("activations", "HardSwish", "hard_swish", lambda x: gated(x, np.clip(wide(x) + 3, 0, 6) / 6)),
    built_in(
        "activations",
        "HardSigmoid",
        "hard_sigmoid",
        lambda x, alpha, beta: np.maximum(np.minimum(wide(x) * alpha + beta, 1), 0),
        [{}, {"alpha": 0.5, "beta": 0.25}],
    ),
    built_in(
        "activations",
        "_sigmoid_gate_slope Swish",
        "_swish swish",
        lambda x, alpha: gated(x, logistic(wide(x) * alpha)) if alpha else wide(x) / 2,
        ALPHAS,
    ),
    built_in("activations", "Gelu", "_gelu gelu", gelu, [{}, {"approximate": "tanh"}]),
    built_in("activations", "LeakyRelu", "leaky_relu", lambda x, alpha: np.where(x < 0, gated(x, alpha), x), ALPHAS),
    built_in(
        "activations",
        "PRelu",
        "prelu",
        lambda x, slope: np.where(x >= 0, x, np.where(x != x, x, x * slope)),
        shapes=BINARY,
    ),
    built_in(
        "activations",
        "_exponential_slope Elu",
        "elu",
        lambda x, alpha: np.where(x < 0, alpha * np.expm1(wide(x)), x),
        ALPHAS,
    ),
    built_in("softmax", "_AlongAxis Softmax", "softmax", lambda x, axis: np.exp(log_softmax(x, axis)), AXES),
    built_in("softmax", "log_softmax_grad LogSoftmax", "log_softmax", log_softmax, AXES),
    built_in("normalization", "LpNormalization", "lp_normalization", lp_normalization, [*AXES, {"p": 1}]),
    built_in(
        "normalization",
        "LRN",
        "lrn",
        lrn,
        [{"size": 3, "alpha": 0.5}, {"size": 4, "alpha": 2.0, "bias": 2.0}, {"size": 1}],
    ),
    built_in(
        "functions",
        "Clip",
        "clip",
        clip,
        shapes=[[(48,), (), ()], [(3, 5), ()], [(3, 5), None, ()], [(4,)], [(4,), (4,)]],
    ),
    built_in(
        "rearranging",
        "_Blocks DepthToSpace",
        "_as_blocks _channels_as_blocks depth_to_space",
        depth_to_space,
        [{"blocksize": 2}, {"blocksize": 2, "mode": "CRD"}, {"blocksize": 3}, {"blocksize": 1}],
        [[(2, 36, 2, 3)], [(1, 8, 1, 2)], [(1, 6, 2, 2)], [(4, 2, 2)]],
    ),
]
