"""The stock remedies, and TensorFlow where it is installed. Without it, JAX stands in for XLA."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch

GRAPHED = "compile + CUDA graph"
# `fallback_random` keeps PyTorch's own generator, so that the results stay the same under a seed.
compiled = partial(torch.compile, dynamic=False, options={"fallback_random": True})

tf = find_spec("tensorflow") and import_module("tensorflow")
tensorflow_training = tf and import_module("speedgap.questions.tensorflow_training")
if tf:
    tf.config.set_visible_devices([], "GPU")  # it is a peer in the CPU's rows only


def tensorflow_twin_of(question):
    return import_module(f"speedgap.questions.{question}.tensorflow_twin")


def in_tensorflow_modes(build):
    return {"tf.function": build("graph"), "TensorFlow XLA": build("xla")} if tf else {}
