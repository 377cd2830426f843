"""The benchmark's models, each as an ONNX file and a PyTorch module. `python benchmarks/zoo.py` exports them all.

MiniLM and SmolLM2 are downloaded. The others have their real architecture and seeded random weights, which cost the
same to run.
"""

import os
import warnings
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opgraph-benchmarks"
CACHES = {"gpt2": (12, 12, 64), "smollm2": (30, 3, 64)}  # layers, heads of keys, and their size
PROMPT, DECODED = 64, 40  # more tokens than an executable keeps plans for, so that each call meets a new shape


def token_feeds(batch, length):
    ids = np.random.default_rng(length).integers(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def image_feeds(seed=0):
    return {"pixels": np.random.default_rng(seed).standard_normal((1, 3, 224, 224), "float32")}


def decoding_feeds(name, cached=PROMPT):
    """One token, after `cached` others."""
    rng, (layers, heads, size) = np.random.default_rng(0), CACHES[name]
    names = [f"past_{kind}_{layer}" for layer in range(layers) for kind in ("key", "value")]
    past = {name: rng.standard_normal((1, heads, cached, size), "float32") for name in names}
    return {"input_ids": np.array([[464]]), "position_ids": np.array([[cached]]), **past}


def decode(run, feeds):
    """Runs a decoder on DECODED tokens, with a cache that grows. Returns the last logits and cache."""
    for _ in range(DECODED):
        logits, *cache = run(feeds)
        position = feeds["position_ids"] + 1
        feeds = dict(zip(feeds, [7 * position, position, *cache]))
    return [logits, *cache]


def module(name):
    """Takes the feeds in their order, and returns the outputs in theirs."""
    import torch

    torch.manual_seed(0)
    model, forward = MODULES[name]()
    wrapper = type("Wrapper", (torch.nn.Module,), {"forward": lambda self, *inputs: forward(self.model, *inputs)})()
    wrapper.model = model
    return wrapper.eval().requires_grad_(False)


def onnx_file(name):
    return published_minilm("model") if name == "minilm" else made_once(name, lambda path: _export(name, path))


def published_minilm(form):
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{form}.onnx")


def made_once(name, write):
    """The path of a file in the cache, which `write(path)` makes if it is missing."""
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        write(str(unfinished := path.with_suffix(f".{os.getpid()}.onnx")))
        unfinished.rename(path)
    return str(path)


def _export(name, path):
    import torch

    feeds, outputs, axes = image_feeds(), ["logits"], {"pixels": {0: "batch"}}
    if name in CACHES:
        feeds = decoding_feeds(name, 5)
        axes = {past: {2: "cached"} for past in feeds if past.startswith("past")}
        outputs += [past.replace("past", "present") for past in axes]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module(name),
            tuple(map(torch.from_numpy, feeds.values())),
            path,
            input_names=list(feeds),
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )


def _minilm():
    from transformers import AutoModel, logging

    logging.disable_progress_bar()

    def forward(model, ids, mask, types):
        return (model(input_ids=ids, attention_mask=mask, token_type_ids=types).last_hidden_state,)

    return AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"), forward


def _resnet50():
    from transformers import ResNetConfig, ResNetForImageClassification

    return _classifier(ResNetForImageClassification(ResNetConfig(num_labels=1000)))


def _mobilenetv2():
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    return _classifier(MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1000, tf_padding=False)))


def _classifier(model):
    """With the statistics of one batch, so that activations neither vanish into subnormals nor blow up."""
    import torch

    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.uniform_(0.3, 0.7)
                layer.bias.uniform_(0.1, 0.5)
        model.train()(torch.randn(2, 3, 224, 224))
    return model, lambda model, pixels: (model(pixels).logits,)


def _gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(attn_implementation="eager")), _with_cache


def _smollm2():
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return AutoModelForCausalLM.from_pretrained(name, dtype="float32", attn_implementation="eager"), _with_cache


def _with_cache(model, ids, positions, *past):
    from transformers import DynamicCache

    cache = DynamicCache()
    for index, (keys, values) in enumerate(zip(past[::2], past[1::2])):
        cache.update(keys[:, :, :0], values[:, :, :0], index)  # creates the layer, with no copy
        cache.layers[index].keys, cache.layers[index].values = keys, values
    logits = model(input_ids=ids, position_ids=positions, cache=cache, use_cache=True).logits
    return (logits, *(part for layer in cache.layers for part in (layer.keys, layer.values)))


MODULES = {"resnet50": _resnet50, "mobilenetv2": _mobilenetv2, "gpt2": _gpt2, "smollm2": _smollm2, "minilm": _minilm}

if __name__ == "__main__":
    for name in MODULES:
        print(onnx_file(name), flush=True)
