"""The whole models of `gpu.py`, which describes the columns."""

import functools
import io
import time
import warnings

import attrs
import gpu_zoo
import numpy as np
import onnx
import torch

import opgraph as og

TOLERANCES = {"float16": 3e-2, "float32": 2e-4}  # of the error's norm, against PyTorch eager's result
WARM_RUNS, CALLS = 5, 20
COMPILING_SECONDS = 330  # no torch.compile starts later than this, so that the script ends within 8 minutes
COLUMNS = ("opgraph", "eager", "graph", "compiled")
MODELS = {"MiniLM": gpu_zoo.MiniLM, "ResNet-50": gpu_zoo.ResNet, "GPT-2": gpu_zoo.GPT2}
SMALL_TRANSFORMER = {"layers": 3, "width": 32, "heads": 2, "words": 100}
TINY = {"MiniLM": SMALL_TRANSFORMER, "ResNet-50": {"depths": (1, 1), "width": 8}, "GPT-2": SMALL_TRANSFORMER}


@attrs.frozen
class Work:
    model: str
    dtype: str
    batch: int = 1

    @property
    def name(self):
        size = {"MiniLM": f" {self.batch}x128", "ResNet-50": f" at batch {self.batch}"}
        return f"{self.model}{size.get(self.model, ', a token with a growing cache')}, {self.dtype}"


def both_batches(dtype):
    return [Work(model, dtype, batch) for model, most in (("MiniLM", 32), ("ResNet-50", 64)) for batch in (1, most)]


WORKS = [*both_batches("float16"), Work("GPT-2", "float16"), *both_batches("float32")]


def feeds_for(work, module, tiny):
    rng, batch = np.random.default_rng(0), min(work.batch, 2) if tiny else work.batch
    if work.model == "ResNet-50":
        return [rng.standard_normal((batch, 3, *[16 if tiny else 224] * 2)).astype(work.dtype)]
    if work.model == "MiniLM":
        ids = rng.integers(module.words.num_embeddings, size=(batch, 8 if tiny else 128))
        return [ids, np.ones_like(ids), np.zeros_like(ids)]
    (heads, size), cached = module.cache_shape, 4 if tiny else 64
    past = [rng.standard_normal((1, heads, cached, size)).astype(work.dtype) for _ in range(2 * len(module.layers))]
    return [np.array([[7]]), np.array([[cached]]), *past]


def exported(module, feeds):
    """The module as a graph. Its batch may vary, or else the length of its cache."""
    names, file = [f"x{index}" for index in range(len(feeds))], io.BytesIO()
    has_cache = isinstance(module, gpu_zoo.GPT2)
    axes = {name: {2: "cached"} for name in names[2:]} if has_cache else {name: {0: "batch"} for name in names}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, tuple(feeds), file, input_names=names, dynamic_axes=axes, opset_version=20, dynamo=False
        )
    return og.load(onnx.load_from_string(file.getvalue()))


def decoding(run, feeds, place):
    """A call that decodes one more token. The cache never stops growing, so no length comes twice."""
    token, _, *cache = feeds
    positions = iter([place(np.array([[position]])) for position in range(cache[0].shape[2], 1024)])

    def decode():
        logits, *cache[:] = run(token, next(positions), *cache)
        return logits, *cache

    return decode


def under_cuda_graph(call):
    """The replay alone, with no copy of feeds or results."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # PyTorch asks for a warm-up on another stream than the default
        for _ in range(3):
            call()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()

    def replay(owner_of_the_operands=call):
        graph.replay()
        return results

    return replay


def warm_results(call):
    *_, results = (call() for _ in range(WARM_RUNS))
    return [(y.cpu().numpy() if isinstance(y, torch.Tensor) else y.get()).astype("float64") for y in results]


class ModelBench:
    def __init__(self, bench, started):
        self.bench, self.started, self.place = bench, started, "cpu" if bench.tiny else "cuda"
        self.loaded = functools.lru_cache(maxsize=1)(self.load)
        self.to_count = []
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False  # float32 is exact on both sides

    def load(self, model, dtype):
        torch.manual_seed(0)
        module = MODELS[model](**TINY[model] if self.bench.tiny else {}).eval().requires_grad_(False)
        module.to(self.place, getattr(torch, dtype))
        graph = exported(module, list(map(self.tensor, feeds_for(Work(model, dtype), module, self.bench.tiny))))
        return module.to(memory_format=torch.channels_last), og.compile(graph, self.bench.device.name)

    def tensor(self, array):
        return torch.from_numpy(array).to(self.place)

    def contenders(self, work):
        """By column, a function that makes the call to time; and the executable."""
        (module, executable), device = self.loaded(work.model, work.dtype), self.bench.device
        feeds = feeds_for(work, module, self.bench.tiny)
        arrays, tensors = list(map(device.upload, feeds)), list(map(self.tensor, feeds))
        if work.model == "GPT-2":  # its shapes never repeat, so there is nothing to capture
            return executable, {
                "opgraph": lambda: decoding(lambda *given: executable.call(given), arrays, device.upload),
                "eager": lambda: decoding(module, tensors, self.tensor),
            }
        if work.model == "ResNet-50":
            tensors = [x.contiguous(memory_format=torch.channels_last) for x in tensors]
        captured = (lambda call: call) if self.bench.tiny else under_cuda_graph
        backend, is_late = "eager" if self.bench.tiny else "inductor", time.time() > self.started + COMPILING_SECONDS
        makers = {
            "opgraph": lambda: functools.partial(executable.call, arrays),
            "eager": lambda: functools.partial(module, *tensors),
            "graph": lambda: captured(functools.partial(module, *tensors)),
        }
        if not is_late:
            compiled = torch.compile(module, dynamic=False, backend=backend)
            makers["compiled"] = lambda: captured(functools.partial(compiled, *tensors))
        return executable, makers

    def row(self, work):
        executable, makers = self.contenders(work)
        calls, times, notes = {name: makers.pop(name)() for name in COLUMNS[:2]}, {}, []
        for name, make in makers.items():
            try:
                calls[name] = make()
            except Exception as error:  # torch.compile needs Triton and a C compiler
                notes.append(f"{name} failed: {' '.join(str(error).split()):.200}")
        results = {name: warm_results(call) for name, call in calls.items()}
        for name, call in calls.items():
            for got, wanted in zip(results[name], results["eager"], strict=True):
                error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
                assert error <= TOLERANCES[work.dtype], f"{work.name}: {name} differs from eager by {error:.1e}"
            times[name] = self.bench.microseconds(self.bench.in_turn([call]), CALLS)
        self.to_count.append((work, calls["opgraph"], calls["eager"], executable.explain()))
        cells = [f"{times[name]:10.0f}" if name in times else f"{'-':>10}" for name in COLUMNS]
        cells += [f"{times[name] / times['opgraph']:10.2f}" if name in times else f"{'-':>10}" for name in COLUMNS[1:]]
        return "\n    ".join([f"{work.name:48}{''.join(cells)}", *notes])

    def launches(self, call):
        """The launches and copies that the host makes in a run, and those that the card then does."""
        with torch.profiler.profile() as profile:  # it sees all of the process's CUDA calls, CuPy's too
            call()
            self.bench.device.xp.cuda.Device().synchronize()
        events = profile.events()
        calls = [event.name for event in events if event.name.startswith("cu") and event.device_type.name == "CPU"]
        made = sum(any(word in name for word in ("Launch", "Memcpy", "Memset")) for name in calls)
        return f"{made:10}{sum(event.device_type.name == 'CUDA' for event in events):10}"

    @torch.no_grad()
    def report(self, works):
        heads = [*COLUMNS, *(f"{name}/og" for name in ("eager", "graph", "comp."))]
        print(f"\n{'Microseconds a run':48}{''.join(f'{head:>10}' for head in heads)}")
        for work in works:
            print(self.row(work), flush=True)
        # Counting comes last, because the profiler slows all later launches.
        lines = [f"\n{'Launches a run':48}{'opgraph':>20}{'eager':>20}", f"{'':48}{'      host      card' * 2}"]
        for work, ours, eager, explanation in self.to_count:
            steps = [line for line in explanation.splitlines() if " on gpu" in line and not line.startswith(" ")]
            replay = [line for line in explanation.splitlines() if line.startswith(("Replayed", "Not replayed"))]
            left = f"{sum(': array on' in line for line in steps)} of {len(steps)} nodes on array kernels"
            lines.append(f"{work.name:48}{self.launches(ours)}{self.launches(eager)}   {'. '.join([left, *replay])}")
        print(*lines, sep="\n")
