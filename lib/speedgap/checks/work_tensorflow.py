"""Counts TensorFlow operations by running them eagerly, which also counts every pass of a loop."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.record import should_record_backprop
from tensorflow.python.framework import op_callbacks

from speedgap.checks.work import Kind, Operation, einsum_flops

Shape = tuple[int, ...]

_MOVEMENT = frozenset(
    """AssignVariableOp BroadcastArgs BroadcastGradientArgs BroadcastTo Cast ConcatOffset ConcatV2 Const
    DestroyResourceOp DynamicStitch ExpandDims Fill GatherNd GatherV2 Identity IdentityN OneHot OnesLike Pack
    Pad PadV2 Range Rank ReadVariableOp Reshape ResourceGather ReverseV2 Shape ShapeN Size Slice Split SplitV
    Squeeze StopGradient StridedSlice StridedSliceGrad Tile Transpose Unpack VarHandleOp ZerosLike
    _EagerConst""".split()  # noqa: SIM905
)
_LINEAR_COST = frozenset(
    """Abs Add AddN AddV2 All Any ArgMax AssignAddVariableOp AssignSubVariableOp AvgPool BiasAdd Cos DivNoNan
    Elu Equal Erf Exp Expm1 FloorDiv FloorMod FusedBatchNormV3 Greater GreaterEqual LeakyRelu Less LessEqual
    Log Log1p LogSoftmax LogicalAnd LogicalNot LogicalOr Max MaxPool Maximum Mean Min Minimum Mul Neg NotEqual
    Pow Prod RandomStandardNormal RandomUniform RealDiv Reciprocal Relu ResourceApplyAdam Rsqrt ScatterNd
    Select SelectV2 Sigmoid Sign Sin Softmax SoftmaxCrossEntropyWithLogits Softplus
    SparseSoftmaxCrossEntropyWithLogits Sqrt Square SquaredDifference Sub Sum Tanh
    UnsortedSegmentSum""".split()  # noqa: SIM905
)


def _text(value: str | bytes) -> str:
    return tf.compat.as_text(value)


def _convolution(name: str, shapes: list[Shape], output: Shape) -> int:
    """Each element on the feature side meets the whole kernel of its channel."""
    features = shapes[2] if "Backprop" in name else output
    kernel = output if "BackpropFilter" in name else shapes[1]
    return 2 * math.prod(features) * math.prod(kernel[: -2 if "Depthwise" in name else -1])


def _cost(name: str, shapes: list[Shape], output: Shape, attributes: Any) -> tuple[Kind, int | None]:
    if name in _MOVEMENT:
        return "movement", 0
    if name == "MatMul" or name.startswith("BatchMatMul"):
        transposed = attributes.get("transpose_a") or attributes.get("adj_x")
        return "product", 2 * math.prod(output) * shapes[0][-2 if transposed else -1]
    if name == "Einsum":
        return "product", einsum_flops(_text(attributes["equation"]), shapes)
    if name.startswith(("Conv2D", "Conv3D", "DepthwiseConv2dNative")):
        return "convolution", _convolution(name, shapes, output)
    if name.replace("Grad", "") in _LINEAR_COST:
        return "elementwise", max(map(math.prod, [*shapes, output]))
    return "uncounted", None


def _shape(value: Any) -> Shape:
    return tuple(value.shape) if tf.is_tensor(value) else tuple(tf.nest.flatten(_python_shape(value)))


def _python_shape(value: Any) -> Any:
    """Eager operations pass arrays, numbers and lists to the callback unconverted."""
    if isinstance(value, list | tuple):
        return [len(value), _python_shape(value[0]) if value else []]
    return list(getattr(value, "shape", ()))


class _Pruner:
    """Spots the gradient of a network's own input, which a graph prunes and PyTorch never computes."""

    def __init__(self) -> None:
        self.weights: dict[int, Any] = {}  # of first layers whose backward pass is still to come

    def prunes(self, name: str, inputs: Any) -> bool:
        if name == "MatMul" or len(inputs) < 2:  # its own gradient function skips what is not needed
            return False
        data, weight = inputs[2 if name.endswith("BackpropInput") else 0], inputs[1]
        if not _is_taped(weight):
            return self.weights.pop(id(weight), None) is not None
        if not _is_taped(data):
            self.weights[id(weight)] = weight
        return False


def _is_taped(value: Any) -> bool:
    return tf.is_tensor(value) and should_record_backprop([getattr(value, "handle", value)])


@contextmanager
def watch(report: Callable[[Operation], None]) -> Iterator[None]:
    pruner = _Pruner()

    def callback(
        op_type: Any, inputs: Any, attributes: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is not None:
            return  # being traced, not run
        name = _text(op_type)
        shapes = [_shape(value) for value in inputs]
        output = _shape(outputs[0]) if outputs else ()
        named = dict(zip(attributes[::2], attributes[1::2], strict=True)) if attributes else {}
        kind, flops = _cost(name, shapes, output, named)
        if kind in ("product", "convolution") and pruner.prunes(name, inputs):
            return
        typed = [value.dtype.name for value in (*(outputs or ()), *inputs[::-1]) if tf.is_tensor(value)]
        stride, device = (), "cpu"
        if kind == "convolution":
            channels_first = _text(named.get("data_format") or "").startswith("NC")
            stride = tuple(named["strides"][2:] if channels_first else named["strides"][1:-1])
        if outputs and "GPU" in outputs[0].device:
            device = "cuda"
        report(
            Operation(name, kind, tuple(shapes), output, typed[0] if typed else "", flops, 1, stride, device)
        )

    was_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)
        tf.config.run_functions_eagerly(was_eager)
