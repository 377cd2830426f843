"""Rank sentences by how near they are in meaning to the first, with all-MiniLM-L6-v2.

    pip install huggingface_hub "tokenizers<1"
    python examples/sentence_similarity.py ["a query" "a sentence" "another" ...]

The first run downloads the model (90 MB) from Hugging Face.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import opgraph as og

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "How do I bake bread at home?",
    "The train to Lisbon leaves at noon.",
    "Knead the dough, let it rise, and put it in a hot oven.",
    "Our cat sleeps on the windowsill all afternoon.",
    "This cake recipe needs three eggs.",
]


def embed(sentences):
    """A unit vector for each sentence: the mean of its tokens' states."""
    graph = og.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    print("The model gives", graph.outputs["last_hidden_state"].type)
    for requirement in graph.requirements:
        print("if", requirement.condition)

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(512)
    encodings = tokenizer.encode_batch(sentences)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feeds = {name: np.array([getattr(e, field) for e in encodings], "int64") for name, field in fields.items()}

    states = og.compile(graph).run(feeds)["last_hidden_state"]
    sums = (states * feeds["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


if __name__ == "__main__":
    query, *others = sys.argv[1:] or SENTENCES
    vectors = embed([query, *others])
    print(f"\nNearest to {query!r}:")
    for similarity, sentence in sorted(zip(vectors[1:] @ vectors[0], others), reverse=True):
        print(f"{similarity:7.3f}  {sentence}")
