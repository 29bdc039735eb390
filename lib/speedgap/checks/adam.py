"""Adam in Keras with PyTorch's arithmetic.

PyTorch adds epsilon to the bias-corrected root of the second moment, Keras to the uncorrected one.
With small gradients the same epsilon therefore gives different early steps.
"""

from typing import Any

from speedgap.optional import require


def keras_epsilon(epsilon: float, beta_2: float, step: Any) -> Any:
    """The epsilon with which Keras's formula gives PyTorch's update at `step`, counted from 1."""
    return epsilon * (1 - beta_2**step) ** 0.5


def keras_adam(learning_rate: float = 1e-3, *, epsilon: float = 1e-8, **options: Any) -> Any:
    """A `keras.optimizers.Adam` that takes the same steps as `torch.optim.Adam`."""
    require("keras_adam", "keras")
    import keras

    class TorchLikeAdam(keras.optimizers.Adam):
        def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
            step = keras.ops.cast(self.iterations + 1, variable.dtype)
            self.epsilon = keras_epsilon(epsilon, self.beta_2, step)
            try:
                super().update_step(gradient, variable, learning_rate)
            finally:
                self.epsilon = epsilon

    return TorchLikeAdam(learning_rate, epsilon=epsilon, **options)
