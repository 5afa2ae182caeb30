"""Writes a policy as one ONNX graph: a batch of raw observations in, actions out."""

import math
from typing import Any

import numpy as np

from dbcem_jax.analysis.output import open_output
from dbcem_jax.envs.spaces import Discrete
from dbcem_jax.errors import require_extra
from dbcem_jax.networks.cnn import STRIDES, NatureCNN
from dbcem_jax.networks.mlp import MLP, NORM_EPSILON
from dbcem_jax.networks.normalization import MAX_NORMALIZED_MAGNITUDE
from dbcem_jax.networks.policy import Policy
from dbcem_jax.types import PathLike

with require_extra("export"):
    import onnx

_OPSET = 17
_ACTIVATIONS = {"relu": "Relu", "tanh": "Tanh", "leaky_relu": "LeakyRelu"}


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node. An input is an earlier node's name, or a constant."""
        names = [item if isinstance(item, str) else self._add_constant(item) for item in inputs]
        output = f"/node_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def _add_constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.constants.append(
            onnx.numpy_helper.from_array(array, f"/constant_{len(self.constants)}")
        )
        return self.constants[-1].name


def export_onnx(policy: Policy, output: PathLike) -> None:
    add, actions = _Graph(), policy.spaces.actions
    x, parts = _add_inputs(add, policy)
    add_network: Any = _add_cnn if isinstance(policy.network, NatureCNN) else _add_mlp
    x = add_network(add, x, policy.network, policy.params["params"])
    x = add("Slice", x, [0], [actions.size], [1])
    result: tuple[int, list[str | int]]
    if isinstance(actions, Discrete):
        add("Add", add("ArgMax", x, axis=1, keepdims=0), actions.start)
        result = (onnx.TensorProto.INT64, ["batch"])
    else:
        low, high = np.array([actions.low, actions.high], np.float32)
        x = add("Add", add("Mul", add("Tanh", x), (high - low) / 2), (high + low) / 2)
        add("Reshape", add("Min", add("Max", x, low), high), [-1, *actions.shape])
        result = (onnx.TensorProto.FLOAT, ["batch", *actions.shape])
    add.nodes[-1].output[0] = "action"

    describe_tensor = onnx.helper.make_tensor_value_info
    inputs = [
        describe_tensor(n, onnx.TensorProto.FLOAT, ["batch", *shape]) for n, shape in parts.items()
    ]
    graph = onnx.helper.make_graph(
        add.nodes, "policy", inputs, [describe_tensor("action", *result)], add.constants
    )
    model = onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", _OPSET)], producer_name="dbcem-jax"
    )
    with open_output(output, [".onnx"]) as path:
        onnx.save(model, path)


def _add_inputs(add: _Graph, policy: Policy) -> tuple[str, dict[str, tuple[int, ...]]]:
    """Returns the normalized flat observation, and the shapes of the graph's inputs by name."""
    spaces, shapes = policy.spaces, policy.spaces.observation_shapes
    names = [f"observation_{i}" for i in range(len(shapes))] if shapes[1:] else ["observation"]
    if spaces.observation_keys:  # The output is named "action".
        names = [
            "observation_action" if key == "action" else key for key in spaces.observation_keys
        ]
    indices = [index for index in range(len(shapes)) if index not in spaces.privileged_parts]
    parts = {
        index: add("Reshape", names[index], [-1, math.prod(shapes[index])]) for index in indices
    }
    for index, class_count, start in spaces.one_hot_parts:
        classes = np.arange(start, start + class_count, dtype=np.float32)
        parts[index] = add("Cast", add("Equal", parts[index], classes), to=onnx.TensorProto.FLOAT)
    x = add("Concat", *parts.values(), axis=1)
    if statistics := policy.observation_statistics:
        mean, std = (np.asarray(a)[spaces.actor_columns] for a in (statistics.mean, statistics.std))
        bound = MAX_NORMALIZED_MAGNITUDE
        x = add("Clip", add("Div", add("Sub", x, mean), std), -bound, bound)
    return x, {names[index]: shapes[index] for index in indices}


def _add_mlp(add: _Graph, x: str, network: MLP, layers: Any) -> str:
    def add_dense(x: str, index: int) -> str:
        return add("Gemm", x, layers[f"Dense_{index}"]["kernel"], layers[f"Dense_{index}"]["bias"])

    for index in range(len(network.hidden)):
        x = add_dense(x, index)
        if network.norm == "rms":
            mean_square = add("ReduceMean", add("Mul", x, x), axes=[1])
            x = add("Div", x, add("Sqrt", add("Add", mean_square, NORM_EPSILON)))
        elif network.norm == "layer":
            norm = layers[f"LayerNorm_{index}"]
            x = add("LayerNormalization", x, norm["scale"], norm["bias"], epsilon=NORM_EPSILON)
        x = add(_ACTIVATIONS[network.activation], x)
    return add_dense(x, len(network.hidden))


def _add_cnn(add: _Graph, x: str, network: NatureCNN, layers: Any) -> str:
    x = add("Div", add("Reshape", x, [-1, *network.frames]), 255.0)
    hidden = [layers[f"layers_{index}"] for index in range(len(layers) - 1)]
    for layer, stride in zip(hidden[: len(network.channels)], STRIDES, strict=False):
        kernel = layer["kernel"].transpose(3, 2, 0, 1)  # ONNX puts channels first.
        x = add("Conv", x, kernel, layer["bias"], strides=[stride, stride])
        x = add(_ACTIVATIONS[network.activation], x)
    x = add("Flatten", add("Transpose", x, perm=[0, 2, 3, 1]))
    for layer in hidden[len(network.channels) :]:
        x = add(_ACTIVATIONS[network.activation], add("Gemm", x, layer["kernel"], layer["bias"]))
    return add("Gemm", x, layers["head"]["kernel"], layers["head"]["bias"])
