"""A small decoder with the nodes that onnxruntime's model builder writes, and random weights."""

import numpy as np
import onnx

HEADS, SHARED, SIZE, HIDDEN, WORDS = 4, 2, 16, 64, 50
_HEAD = """
one = Constant<value_ints = [1]>()
axis = Constant<value_int = 1>()
counts = ReduceSum(attention_mask, one)
ends = Sub(counts, one)
last = Cast<to = 6>(ends)
sizes = Shape(attention_mask)
tokens = Gather(sizes, axis)
total = Cast<to = 6>(tokens)
stream0 = Gather(words, input_ids)
x0 = SimplifiedLayerNormalization(stream0, scale)
"""
_PACKED = """
qkv# = MatMul(x#, wqkv#)
heads#, present_key#, present_value# = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, do_rotary = 1>
    (qkv#, , , past_key#, past_value#, last, total, cos, sin)
"""
_APART = """
q# = MatMul(x#, wq#)
k# = MatMul(x#, wk#)
v# = MatMul(x#, wv#)
turned_q# = com.microsoft.RotaryEmbedding(q#, position_ids, cos, sin)
turned_k# = com.microsoft.RotaryEmbedding(k#, position_ids, cos, sin)
heads#, present_key#, present_value# = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, scale = 0.25>
    (turned_q#, turned_k#, v#, past_key#, past_value#, last, total)
"""
_REST = """
mixed# = MatMul(heads#, wout#)
normed#, , , middle# = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-5>(stream#, mixed#, scale)
gate# = MatMul(normed#, wgate#)
up# = MatMul(normed#, wup#)
open# = Sigmoid(gate#)
silu# = Mul(gate#, open#)
gated# = Mul(silu#, up#)
down# = MatMul(gated#, wdown#)
x@, , , stream@ = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-5>(middle#, down#, scale)
"""


def decoder(layers, packed):
    """With `packed`, one product gives q, k and v, and the attention turns them itself."""
    layer = (_PACKED if packed else _APART) + _REST
    body = "".join(layer.replace("#", str(n)).replace("@", str(n + 1)) for n in range(layers))
    caches = [f"{kind}{n}" for n in range(layers) for kind in ("key", "value")]
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        decoder (
            int64[batch, length] input_ids, int64[batch, length] position_ids, int64[batch, all] attention_mask,
            {", ".join(f"float[batch, {SHARED}, past, {SIZE}] past_{name}" for name in caches)}
        ) => (float[] logits, {", ".join(f"float[] present_{name}" for name in caches)})
        {{ {_HEAD} {body} logits = MatMul(x{layers}, wwords) }}
    """)
    rng, angles = np.random.default_rng(0), np.arange(256)[:, None] * 0.5 ** np.arange(SIZE // 2)
    weights = {"cos": np.cos(angles), "sin": np.sin(angles), "scale": rng.uniform(0.5, 1.5, HIDDEN)}
    weights["words"] = rng.standard_normal((WORDS, HIDDEN))
    widths = {"wqkv": (HEADS + 2 * SHARED) * SIZE, "wk": SHARED * SIZE, "wv": SHARED * SIZE, "wwords": WORDS}
    for name in (node.input[1] for node in model.graph.node if node.op_type == "MatMul"):
        weights[name] = rng.standard_normal((HIDDEN, widths.get(name.rstrip("0123456789"), HIDDEN))) / 8
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w.astype("float32"), n) for n, w in weights.items())
    return model
