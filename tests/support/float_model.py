"""A Llama or Qwen2 GGUF run plainly in float32, as the measure of the kernels' accuracy."""

import numpy as np

from ttft.engine.backends.openvino.shape import ModelSizes, turns_per_position
from ttft.engine.gguf_file import GgufFile


def float_logits(path, tokens):
    """A row for each token."""
    file = GgufFile(path)
    shape, count = ModelSizes.of(file), len(tokens)
    angles = np.arange(count)[:, None] * turns_per_position(file, shape.head_size)
    turns = np.exp(1j * angles).astype(np.complex64)
    future = np.triu(np.full((count, count), -np.inf, np.float32), 1)

    def norm(values, name):
        spread = np.sqrt(np.mean(values**2, axis=-1, keepdims=True) + shape.norm_epsilon)
        return values / spread * file.tensors[f"{name}.weight"].floats()

    def product(values, name):
        bias = file.tensors.get(f"{name}.bias")
        return values @ file.tensors[f"{name}.weight"].floats().T + (bias.floats() if bias else 0)

    def heads(values, name):
        each = product(values, name).reshape(count, -1, shape.head_size).swapaxes(0, 1)
        return each.repeat(shape.heads // len(each), axis=0)

    def rotated(each):
        """The order of its values does not matter, as a query's is the same as a key's."""
        is_interleaved = file.family == "llama"
        real, imaginary = (
            (each[..., ::2], each[..., 1::2]) if is_interleaved else np.dsplit(each, 2)
        )
        return ((real + 1j * imaginary) * turns).view(np.float32)

    state = file.tensors["token_embd.weight"].taking(np.array(tokens)).floats()
    for layer in (f"blk.{number}." for number in range(shape.layers)):
        normed = norm(state, layer + "attn_norm")
        queries, keys, values = (heads(normed, f"{layer}attn_{part}") for part in "qkv")
        attended = []
        for query, key, value in zip(rotated(queries), rotated(keys), values, strict=True):
            scores = query @ key.T * shape.head_size**-0.5 + future
            weights = np.exp(np.maximum(scores - scores.max(axis=1, keepdims=True), -60))
            attended.append(weights @ value / weights.sum(axis=1, keepdims=True))
        state = state + product(np.hstack(attended), layer + "attn_output")
        normed = norm(state, layer + "ffn_norm")
        gate = product(normed, layer + "ffn_gate")
        hidden = gate * (1 + np.tanh(gate / 2)) / 2 * product(normed, layer + "ffn_up")
        state = state + product(hidden, layer + "ffn_down")
    head = "output" if "output.weight" in file.tensors else "token_embd"
    return product(norm(state, "output_norm"), head)


def mean_divergence(logits, reference):
    """Kullback and Leibler's, of the first's chances from the second's."""
    ours, right = (each - each.max(axis=1, keepdims=True) for each in (logits, reference))
    ours, right = (e - np.log(np.exp(e).sum(axis=1, keepdims=True)) for e in (ours, right))
    return float((np.exp(right) * (right - ours)).sum(axis=1).mean())
