import keras
import numpy as np
import tensorflow as tf


def build_model():
    return keras.Sequential(
        [
            keras.Input((14, 14, 1)),
            keras.layers.Conv2D(6, 3, activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(32, activation="relu"),
            keras.layers.Dense(10),
        ]
    )


def main():
    keras.utils.set_random_seed(13)
    rng = np.random.default_rng(13)
    labels = rng.integers(0, 10, 2048)
    images = (0.3 * rng.normal(size=(10, 14, 14, 1))[labels] + rng.normal(size=(2048, 14, 14, 1))).astype(
        "float32"
    )
    dataset = tf.data.Dataset.from_tensor_slices((images, labels)).batch(32)

    model = build_model()
    optimizer = keras.optimizers.Adam(1e-3)
    loss_fn = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_fn(y, model(x, training=True))
        grads = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=False))
        return loss

    for epoch in range(3):
        for x, y in dataset:
            loss = train_step(x, y)
        print(f"Epoch {epoch + 1}, loss: {float(loss):.4f}")
    print(f"result: {float(loss):.6f}")


if __name__ == "__main__":
    main()
