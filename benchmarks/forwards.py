"""Tiny forward passes, one call at a time."""

import io
import warnings
from functools import partial

import jax
import numpy as np
import onnxruntime
import torch
from torch import nn

from benchmarks.peers import tf
from benchmarks.small_steps import stack, through
from benchmarks.trainers import JAX, TENSORFLOW
from speedgap import accelerate
from speedgap.frameworks import to_numpy
from speedgap.questions import tiny
from speedgap.questions.tiny import jax_twin, onnx_twin
from speedgap.questions.weights import twin_weights


def in_torch(model, x):
    return {
        "eager": partial(model, x),
        "speedgap": partial(accelerate(model), x),
        "torch.compile": partial(torch.compile(model), x),
    }


def question_2():
    model, x = tiny.problem()
    return in_torch(model, x) | {
        "NumPy": partial(tiny.numpy_tuned(model), x.numpy()),
        "ONNX Runtime": onnx_twin.forward(model, x, 1),
        "JAX": jax_twin.forward(model, x),
    }


def policy(sizes, batch, activation):
    torch.manual_seed(0)
    model = stack(sizes, {"tanh": nn.Tanh, "relu": nn.ReLU}[activation]).requires_grad_(False).eval()
    x, weights = torch.randn(*batch, sizes[0]), twin_weights(model)
    array, zero = to_numpy(x), np.zeros((), np.float32)
    *hidden, (last, last_bias) = zip(*[iter(weights.values())] * 2, strict=True)
    activate = np.tanh if activation == "tanh" else partial(np.maximum, zero)

    def in_numpy(x):
        for weight, bias in hidden:
            x = x.dot(weight)
            x += bias
            activate(x, out=x)
        return x.dot(last) + last_bias

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, (x,), exported := io.BytesIO(), input_names=["x"], output_names=["y"], dynamo=False
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    run, names, feed = onnxruntime.InferenceSession(exported.getvalue(), options).run, ["y"], {"x": array}
    variants = in_torch(model, x)
    if tf:
        network = tf.function(
            lambda x: through(weights, x[None], getattr(TENSORFLOW, activation))[0], jit_compile=True
        )
        variants["TensorFlow XLA"] = partial(network, tf.constant(array))
    return variants | {
        "NumPy": partial(in_numpy, array),
        "ONNX Runtime": lambda: run(names, feed)[0],
        "JAX": partial(
            jax.jit(lambda x: through(weights, x, getattr(JAX, activation))), jax.device_put(array)
        ),
    }
