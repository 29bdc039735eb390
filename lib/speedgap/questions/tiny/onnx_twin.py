"""The tiny network in ONNX Runtime."""

import onnxruntime
import torch
from onnx import helper, numpy_helper

from speedgap.frameworks import to_numpy
from speedgap.questions.tiny import TinyNet
from speedgap.timing.variant import Variant


def forward(model: TinyNet, x: torch.Tensor, threads: int) -> Variant:
    nodes, value = [], "x"
    for layer, activation in (("first", "Relu"), ("second", "Relu"), ("head", "Exp")):
        inputs = [value, f"{layer}.weight", f"{layer}.bias"]
        nodes.append(helper.make_node("Gemm", inputs, [f"{layer}.sum"], transB=1))
        nodes.append(helper.make_node(activation, [f"{layer}.sum"], [value := layer]))
    rows = to_numpy(x).reshape(-1, x.shape[-1])
    element = helper.np_dtype_to_tensor_dtype(rows.dtype)
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info("x", element, rows.shape)],
        [helper.make_tensor_value_info(value, element, (len(rows), 1))],
        [numpy_helper.from_array(to_numpy(weight), name) for name, weight in model.named_parameters()],
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    run, names, feed, pick = session.run, [value], {"x": rows}, 0 if x.ndim == 1 else slice(None)
    return Variant(lambda: run(names, feed)[0][pick], framework="ONNX Runtime")
