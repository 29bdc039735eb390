import keras
import numpy as np
import tensorflow as tf


def main():
    rng = np.random.default_rng(42)
    x = rng.normal(size=(4096, 256)).astype("float32")
    y = np.tanh(x[:, :4] + x[:, 4:8])

    keras.utils.set_random_seed(42)
    model = keras.Sequential(
        [
            keras.Input((256,)),
            keras.layers.Dense(768, activation="relu"),
            keras.layers.Dense(768, activation="relu"),
            keras.layers.Dense(4),
        ]
    )
    opt = keras.optimizers.SGD(0.05)

    @tf.function
    def step(xb, yb):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(xb) - yb))
        opt.apply_gradients(
            zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables, strict=False)
        )
        return loss

    for xb, yb in tf.data.Dataset.from_tensor_slices((x, y)).batch(256).repeat(15):
        loss = step(xb, yb)
    print(f"result: {float(loss):.6f}")


if __name__ == "__main__":
    main()
