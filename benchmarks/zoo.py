"""The benchmark's models, each as an ONNX file and a PyTorch module. `python benchmarks/zoo.py` exports them all.

MiniLM is downloaded. The others have their real architecture and seeded random weights, which cost the same to run.
"""

import os
import warnings
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opgraph-benchmarks"
GPT2_LAYERS, GPT2_HEADS, GPT2_HEAD_SIZE = 12, 12, 64
PAST = [f"past_{kind}_{layer}" for layer in range(GPT2_LAYERS) for kind in ("key", "value")]


def token_feeds(batch, length):
    ids = np.random.default_rng(length).integers(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def image_feeds():
    return {"pixels": np.random.default_rng(0).standard_normal((1, 3, 224, 224), "float32")}


def decoding_feeds(cached):
    """One token, after `cached` others."""
    rng = np.random.default_rng(0)
    past = {name: rng.standard_normal((1, GPT2_HEADS, cached, GPT2_HEAD_SIZE), "float32") for name in PAST}
    return {"input_ids": np.array([[464]]), "position_ids": np.array([[cached]]), **past}


def module(name):
    """Takes the feeds in their order, and returns the outputs in theirs."""
    import torch

    torch.manual_seed(0)
    model, forward = {"minilm": _minilm, "resnet50": _resnet50, "mobilenetv2": _mobilenetv2, "gpt2": _gpt2}[name]()
    wrapper = type("Wrapper", (torch.nn.Module,), {"forward": lambda self, *inputs: forward(self.model, *inputs)})()
    wrapper.model = model
    return wrapper.eval().requires_grad_(False)


def onnx_file(name):
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        _export(name, unfinished := path.with_suffix(f".{os.getpid()}"))
        unfinished.rename(path)
    return str(path)


def _export(name, path):
    import torch

    feeds, outputs, axes = image_feeds(), ["logits"], {"pixels": {0: "batch"}}
    if name == "gpt2":
        feeds, axes = decoding_feeds(5), {past: {2: "cached"} for past in PAST}
        outputs += [past.replace("past", "present") for past in PAST]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module(name),
            tuple(map(torch.from_numpy, feeds.values())),
            str(path),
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
    from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel

    def forward(model, ids, positions, *past):
        cache = DynamicCache()
        for index in range(GPT2_LAYERS):
            layer_keys, layer_values = past[2 * index : 2 * index + 2]
            cache.update(layer_keys[:, :, :0], layer_values[:, :, :0], index)  # creates the layer, with no copy
            cache.layers[index].keys, cache.layers[index].values = layer_keys, layer_values
        logits = model(input_ids=ids, position_ids=positions, cache=cache, use_cache=True).logits
        return (logits, *(part for layer in cache.layers for part in (layer.keys, layer.values)))

    return GPT2LMHeadModel(GPT2Config(attn_implementation="eager")), forward


if __name__ == "__main__":
    for name in ("resnet50", "mobilenetv2", "gpt2", "minilm"):
        print(onnx_file(name), flush=True)
