import operator
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import dot as imported_dot
from torch import nn
from torch.nn import functional as F

from speedgap import compare_work, count_work
from speedgap.checks import work_numpy

sizes = st.integers(1, 6)
few = settings(max_examples=6)  # each count searches every loaded module for NumPy's products


@pytest.fixture(scope="module")
def tf():
    return pytest.importorskip("tensorflow")


@few
@given(sizes, sizes, sizes, sizes)
def test_products_agree_across_frameworks(tf, b, m, k, n):
    x, y = torch.ones(b, m, k), torch.ones(k, n)
    u, v = tf.ones((b, m, k)), tf.ones((k, n))
    calls = [
        lambda: x @ y,
        lambda: torch.einsum("bmk,kn->bmn", x, y.clone()) if k > 1 else x @ y,
        lambda: u @ v,
        lambda: tf.einsum("...k,kn->...n", u, v),
        lambda: tf.matmul(v, u, transpose_a=True, transpose_b=True),
    ]
    assert {count_work(call).matrix_flops for call in calls} == {2 * b * m * k * n}


@few
@given(sizes, sizes, st.integers(1, 3), st.integers(1, 2))
def test_convolutions_and_their_gradients_agree(tf, inputs, outputs, kernel, stride):
    x, w = (
        torch.ones(2, inputs, 7, 7, requires_grad=True),
        torch.ones(outputs, inputs, kernel, kernel, requires_grad=True),
    )
    u, v = tf.Variable(tf.ones((2, 7, 7, inputs))), tf.Variable(tf.ones((kernel, kernel, inputs, outputs)))

    def in_tensorflow():
        with tf.GradientTape() as tape:
            y = tf.nn.conv2d(u, v, stride, "VALID")
        tape.gradient(y, [u, v])

    expected = 3 * 2 * 2 * ((7 - kernel) // stride + 1) ** 2 * inputs * outputs * kernel**2
    assert count_work(lambda: F.conv2d(x, w, stride=stride).sum().backward()).matrix_flops == expected
    assert count_work(in_tensorflow).matrix_flops == expected


@pytest.mark.parametrize(
    ("in_torch", "layer", "options"),
    [
        (nn.Conv1d(6, 4, 3), "Conv1D", {"filters": 4, "kernel_size": 3}),
        (nn.ConvTranspose1d(6, 4, 3), "Conv1DTranspose", {"filters": 4, "kernel_size": 3}),
        (nn.Linear(6, 4), "EinsumDense", {"equation": "abc,cd->abd", "output_shape": (6, 4)}),
        (nn.LSTM(6, 4, batch_first=True), "LSTM", {"units": 4}),
    ],
)
def test_no_framework_is_charged_for_the_gradient_of_its_input(tf, in_torch, layer, options):
    in_keras, x = getattr(tf.keras.layers, layer)(**options), tf.ones((2, 6, 6))

    def in_tensorflow():
        with tf.GradientTape() as tape:
            y = in_keras(x)
        tape.gradient(y, in_keras.trainable_variables)

    in_tensorflow()
    ours = count_work(lambda: in_torch(torch.ones(2, 6, 6))[0].sum().backward()).matrix_flops
    # Keras runs one extra step of a recurrent cell, to learn its shapes.
    assert count_work(in_tensorflow).matrix_flops == pytest.approx(ours, rel=0.05 * (layer == "LSTM"))


@pytest.mark.gpu
def test_cudnns_recurrent_layers_count_as_the_cpus_do():
    def flops(device):
        layers, x = nn.LSTM(8, 4, 2, device=device), torch.ones(5, 2, 8, device=device)
        return count_work(lambda: layers(x)[0].sum().backward()).matrix_flops

    assert flops("cuda") == flops("cpu")


def test_what_pytorchs_own_counter_misses():
    x, q = torch.ones(5, 2, 8), torch.ones(1, 2, 6, 4)
    assert count_work(lambda: nn.LSTM(8, 4)(x)).matrix_flops == 2 * 10 * 16 * 12
    assert count_work(lambda: F.scaled_dot_product_attention(q, q, q)).matrix_flops == 2 * 2 * 2 * 6 * 6 * 4
    assert count_work(lambda: x[:, 0] @ x[0, 0]).flops == 2 * 5 * 8
    assert count_work(x.tanh).flops == 80


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_modes_hide_nothing(mode):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.ones(2, 5, 8)
    work = count_work(mode()(lambda: layer(x)))
    assert work.matrix_flops == count_work(lambda: layer(x)).matrix_flops > 0 and not work.uncounted


def test_compiled_functions_and_loops_are_counted(tf):
    x, u = torch.ones(4, 4), tf.ones((4, 4))
    assert count_work(torch.compile(lambda: x @ x, backend="eager")).flops == 128
    looped = tf.function(lambda: tf.while_loop(lambda i, _: i < 5, lambda i, y: (i + 1, y @ u), (0, u)))
    looped()
    assert count_work(looped).matrix_flops == 5 * 128
    assert not tf.config.functions_run_eagerly()


def test_nothing_is_a_silent_zero(tf):
    x = torch.eye(4)
    assert count_work(lambda: torch.fft.fft(x)).uncounted == ("_fft_r2c",)
    assert "mm" in count_work(lambda: x.to_sparse() @ x).uncounted
    assert count_work(lambda: tf.linalg.inv(tf.eye(3))).uncounted[-1] == "MatrixInverse"
    unseen = count_work(lambda: np.eye(3) + 1)
    assert "NumPy" in unseen.uncounted[0] and "At least" in repr(unseen)
    assert "unknown" in repr(compare_work({"torch": count_work(lambda: x @ x), "numpy": unseen}))


def test_shapes_dtypes_and_the_side_by_side_view():
    x = torch.ones(2, 3, dtype=torch.float64)
    once, twice = count_work(lambda: x @ x.T), count_work(lambda: (x @ x.T, x @ x.T))
    (product,) = twice.matrix_operations
    assert (product.shapes, product.dtype, product.calls, product.flops) == (
        ((2, 3), (3, 2)),
        "float64",
        2,
        48,
    )
    assert "2.00×" in repr(compare_work({"once": once, "twice": twice}))


@few
@given(sizes, sizes, sizes, sizes)
def test_numpy_products_however_they_are_spelt(b, m, k, n):
    x, y = np.ones((b, m, k)), np.ones((k, n))
    calls = [
        lambda: x @ y,
        lambda: x.tolist() @ y,
        lambda: x.dot(y),
        lambda: np.matmul(x, y),
        lambda: imported_dot(x, y),
        lambda: np.tensordot(x, y, 1),
        lambda: np.einsum("...k,kn->...n", x, y, optimize=True),
    ]
    assert [count_work(call).matrix_flops for call in calls] == [2 * b * m * k * n] * len(calls)


def test_numpy_is_left_as_it_was():
    x, before = np.arange(4.0).reshape(2, 2), (np.matmul, imported_dot, np.ndarray.__matmul__, np.ndarray.dot)
    with pytest.raises(ValueError, match="mismatch"):
        count_work(lambda: x @ np.ones(3))
    assert before == (np.matmul, imported_dot, np.ndarray.__matmul__, np.ndarray.dot)
    assert count_work(lambda: operator.imatmul(x, np.eye(2) * 2)).flops == 16
    assert (x @ x).tolist() == [[8, 12], [24, 44]]
    assert count_work(lambda: np.linalg.inv(x)).uncounted == ("numpy.inv", "NumPy's elementwise arithmetic")


@settings(max_examples=20)
@given(st.integers(1, 3), st.booleans(), *[st.integers(1, 3)] * 4, st.booleans())
def test_each_gradient_of_any_convolution_costs_its_forward_pass(
    dimensions, transposed, groups, inputs, outputs, stride, input_gradient
):
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{dimensions}d")
    layer = kind(groups * inputs, groups * outputs, 2, stride, groups=groups)
    x = torch.ones(2, groups * inputs, *[4] * dimensions, requires_grad=input_gradient)
    forward = 2 * (x if transposed else layer(x))[:, 0].numel() * layer.weight.numel()
    assert count_work(lambda: layer(x)).matrix_flops == forward
    assert count_work(lambda: layer(x).sum().backward()).matrix_flops == (2 + input_gradient) * forward


@pytest.mark.parametrize("input_gradient", [False, True])
@pytest.mark.parametrize(
    ("convolve", "kernel", "positions"),
    [
        (lambda nn, x, w: nn.depthwise_conv2d(x, w, [1] * 4, "VALID"), (3, 3, 4, 2), 16),
        (lambda nn, x, w: nn.conv2d_transpose(x, w, (1, 13, 13, 5), 2, "VALID"), (3, 3, 5, 4), 36),
    ],
)
def test_tensorflows_depthwise_and_transposed_gradients(tf, convolve, kernel, positions, input_gradient):
    x, weight = tf.ones((1, 6, 6, 4)), tf.Variable(tf.ones(kernel))
    x = tf.Variable(x) if input_gradient else x

    def step():
        with tf.GradientTape() as tape:
            y = convolve(tf.nn, x, weight)
        tape.gradient(y, [weight, x][: 1 + input_gradient])

    assert count_work(step).matrix_flops == (2 + input_gradient) * 2 * positions * np.prod(kernel)


def test_tensorflows_grouped_convolution(tf):
    x, weight = tf.ones((1, 6, 6, 4)), tf.ones((3, 3, 2, 6))
    assert count_work(lambda: tf.nn.conv2d(x, weight, 1, "VALID")).matrix_flops == 2 * 16 * 3 * 3 * 2 * 6


def test_work_in_other_threads_and_processes_is_named():
    x = torch.ones(200, 200)

    def in_a_new_thread():
        thread = threading.Thread(target=x.mm, args=[x])
        thread.start()
        thread.join()

    assert "work in other threads" in count_work(in_a_new_thread).uncounted
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        work = count_work(lambda: x + pool.submit(x.mm, x).result())
    assert work.uncounted == ("work in other threads",) and "At least" in repr(work)
    assert not count_work(lambda: x @ x).uncounted
    command = [sys.executable, "-c", "import time\nwhile time.process_time() < 0.05: pass"]
    assert "work in other processes" in count_work(lambda: subprocess.run(command)).uncounted


def test_an_unknown_python_is_left_untouched_and_says_so(monkeypatch):
    monkeypatch.setattr(work_numpy, "_SIZE_WORD", 1)
    x = np.ones((2, 2))
    work = count_work(lambda: np.dot(x @ x, x))
    assert work.flops == 16 and "NumPy's @ and .dot(), on this Python" in work.uncounted
