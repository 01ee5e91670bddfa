"""One step of a model as an OpenVINO graph, over the tokens of all its chunks in a row.

The norm and the rotation are written in just the forms that OpenVINO fuses into one kernel each.
"""

from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray
from openvino import opset15 as op
from openvino.op import Constant, _PagedAttentionExtension

from ttft.engine.backends.openvino.packing import GROUP, halves_apart
from ttft.engine.backends.openvino.shape import ModelSizes
from ttft.engine.gguf_file import GgufFile

Node = Any
_ANY = -1
# Where each chunk's tokens and blocks are, in the order that the attention takes them.
_PLACES = ("starts", "token_bounds", "blocks", "block_bounds")


def cache_names(layer: int) -> tuple[str, str]:
    """OpenVINO finds these inputs by their names."""
    return f"key_cache.{layer}", f"value_cache.{layer}"


def build_graph(source: GgufFile, packed: GgufFile) -> ov.Model:
    return _Graph(source, packed).model()


def _number(value: object, kind: type = np.float32) -> Node:
    return op.constant(np.array(value, kind))


def _sizes(*values: int) -> Node:
    return _number(values, np.int64)


def _reshaped(node: Node, *sizes: int) -> Node:
    return op.reshape(node, _sizes(*sizes), special_zero=False)


def _shared(data: NDArray[np.uint8], kind: ov.Type, *sizes: int) -> Node:
    return Constant(ov.Tensor(data, ov.Shape(sizes), kind), shared_memory=True)


class _Graph:
    def __init__(self, source: GgufFile, packed: GgufFile) -> None:
        self._source, self._packed, self._shape = source, packed, ModelSizes.of(source)
        self._inputs: list[Node] = []
        angles = [_ANY, 1, 1, self._shape.head_size]
        self._cosines = self._input("cosines", angles, ov.Type.f32)
        self._sines = self._input("sines", angles, ov.Type.f32)
        self._places = [self._input(name, [_ANY], ov.Type.i32) for name in _PLACES]
        self._longest = self._input("longest", [], ov.Type.i32)

    def model(self) -> ov.Model:
        state = self._input("embeddings", [_ANY, self._shape.width], ov.Type.f32)
        sampled = self._input("sampled", [_ANY], ov.Type.i32)
        for layer in range(self._shape.layers):
            name = f"blk.{layer}."
            attended = self._attention(self._norm(state, name + "attn_norm"), layer)
            if layer == self._shape.layers - 1:  # The other tokens only had to fill the cache.
                state, attended = (op.gather(each, sampled, 0) for each in (state, attended))
            state = op.add(state, self._product(attended, name + "attn_output"))
            normed = self._norm(state, name + "ffn_norm")
            gate = op.swish(self._product(normed, name + "ffn_gate"))
            hidden = op.multiply(gate, self._product(normed, name + "ffn_up"))
            state = op.add(state, self._product(hidden, name + "ffn_down"))
        return ov.Model([self._product(self._norm(state, "output_norm"), "output")], self._inputs)

    def _input(self, name: str, sizes: list[int], kind: ov.Type) -> Node:
        parameter = op.parameter(sizes, kind, name=name)
        parameter.output(0).set_names({name})
        self._inputs.append(parameter)
        return parameter

    def _norm(self, values: Node, name: str) -> Node:
        mean_square = op.reduce_mean(op.power(values, _number(2)), _sizes(-1), keep_dims=True)
        spread = op.sqrt(op.add(mean_square, _number(self._shape.norm_epsilon)))
        normed = op.multiply(values, op.power(spread, _number(-1)))
        return op.multiply(_number(self._source.tensors[f"{name}.weight"].floats()), normed)

    def _product(self, values: Node, name: str) -> Node:
        result = op.matmul(values, self._matrix(name), False, True)
        if bias := self._source.tensors.get(f"{name}.bias"):
            order = halves_apart(self._source, name, bias.shape[0])
            result = op.add(result, _number(bias.floats()[None, order]))
        if offsets := self._packed.tensors.get(f"{name}.offsets"):
            # A group's offset multiplies the sum of its inputs.
            sums = op.reduce_sum(_reshaped(values, _ANY, offsets.shape[1], GROUP), _sizes(-1))
            matrix = op.convert(_shared(offsets.rows, ov.Type.f16, *offsets.shape), ov.Type.f32)
            result = op.add(result, op.matmul(sums, matrix, False, True))
        return result

    def _matrix(self, name: str) -> Node:
        """OpenVINO leaves it packed, and unpacks a tile at a time as it multiplies."""
        tensors = self._packed.tensors
        if floats := tensors.get(f"{name}.floats"):
            return op.convert(_shared(floats.rows, ov.Type.f16, *floats.shape), ov.Type.f32)
        scales = tensors[f"{name}.scales"]
        if values := tensors.get(f"{name}.values"):
            numbers = _shared(values.rows, ov.Type.i8, *scales.shape, GROUP)
        else:
            numbers = _shared(tensors[f"{name}.nibbles"].rows, ov.Type.i4, *scales.shape, GROUP)
        scaled = op.multiply(
            op.convert(numbers, ov.Type.f16), _shared(scales.rows, ov.Type.f16, *scales.shape, 1)
        )
        return op.convert(_reshaped(scaled, scales.shape[0], _ANY), ov.Type.f32)

    def _rotated(self, values: Node, name: str, heads: int) -> Node:
        size = self._shape.head_size
        each = _reshaped(self._product(values, name), _ANY, heads, 1, size)
        if f"{name}_norm.weight" in self._source.tensors:
            each = self._norm(each, f"{name}_norm")
        first, second = (
            op.slice(each, _sizes(start), _sizes(end), _sizes(1), _sizes(3))
            for start, end in ((0, size // 2), (size // 2, np.iinfo(np.int64).max))
        )
        turned = op.concat([op.multiply(second, _number(-1)), first], axis=-1)
        rotated = op.add(op.multiply(each, self._cosines), op.multiply(turned, self._sines))
        return _reshaped(rotated, _ANY, heads * size)

    def _attention(self, values: Node, layer: int) -> Node:
        shape, name = self._shape, f"blk.{layer}.attn_"
        inputs = [
            self._rotated(values, name + "q", shape.heads),
            self._rotated(values, name + "k", shape.kv_heads),
            self._product(values, name + "v"),
            *(self._input(each, [_ANY] * 4, ov.Type.dynamic) for each in cache_names(layer)),
            *self._places,
            _number(shape.head_size**-0.5),
            _number(0, np.int32),  # No sliding window.
            _number([]),  # No ALiBi.
            self._longest,
            *_unused_features(),
        ]
        attention = _PagedAttentionExtension([each.output(0) for each in inputs])
        for part in "kv":
            attention.get_rt_info()[f"num_{part}_heads"] = shape.kv_heads
            attention.get_rt_info()[f"{part}_head_size"] = shape.head_size
        return attention.output(0)


def _unused_features() -> list[Node]:
    """The attention's other inputs. They differ between releases, which is why one is pinned."""
    nothing = np.empty(0)
    zero, integers, floats = (0, np.int32), (nothing, np.int32), (nothing, np.float32)
    features: dict[str, list[tuple[object, type]]] = {
        "score aggregation": [integers],
        "cache rotation": [integers, integers, floats],
        "sparse attention": [floats, zero, zero],
        "sinks": [floats],
        "cache eviction": [zero, integers, integers, integers],
        "token types": [integers],
        "query bias": [(nothing, np.uint8), integers],
    }
    return [_number(*each) for inputs in features.values() for each in inputs]
