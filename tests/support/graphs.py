"""Make a real ONNX speech tokenizer with seeded weights, and run one in the plain way."""

import numpy as np
import onnx
import onnxruntime
from transformers import WhisperFeatureExtractor

CODES = 6561


def save_graph(path, stride=4, inputs=("feats", "feats_length"), **saving):
    """Save a graph in which every token depends on the sum of all frames, and on the length."""
    features, length = inputs
    graph = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        tokenizer (int32[1] {length}, float[1, 128, T] {features}) => (int64[1, N] indices) {{
            time = Constant<value = int64[1] {{2}}>()
            count = Cast<to = 1>({length})
            total = ReduceSum({features}, time)
            mean = Div(total, count)
            centred = Sub({features}, mean)
            hidden = Conv<strides = [{stride}], pads = [{stride - 1}, {stride - 1}]>(centred, kernel)
            scores = MatMul(codebook, hidden)
            indices = ArgMax<axis = 1, keepdims = 0>(scores)
        }}""")
    rng = np.random.default_rng(0)
    for name, shape in (("kernel", (8, 128, 2 * stride - 1)), ("codebook", (CODES if stride == 4 else 4096, 8))):
        graph.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(size=shape).astype("float32"), name))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(graph, path, **saving)
    return path


def run_graph(path, features):
    given = {"feats": features[None].astype("float32"), "feats_length": np.array([features.shape[1]], "int32")}
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, given)[0].reshape(-1, 1)


def whisper_tokens(path, samples, stride=4):
    extractor = WhisperFeatureExtractor(feature_size=128)
    [features] = extractor(samples, sampling_rate=16_000, padding="longest", truncation=False).input_features
    tokens, start = [], 0
    while True:
        window = run_graph(path, features[:, start : start + 3000])
        is_last = start + 3000 >= features.shape[1]
        tokens.append(window[200 // stride if start else 0 : None if is_last else -200 // stride])
        if is_last:
            return np.concatenate(tokens)
        start += 2600
