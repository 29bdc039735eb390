import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(3)
rng = np.random.default_rng(3)

x = rng.normal(size=(2048, 20)).astype("float32")
y = np.sin(x[:, :1]) + 0.5 * x[:, 1:2] * x[:, 2:3]

model = keras.Sequential(
    [
        keras.Input((20,)),
        keras.layers.Dense(64, activation="relu"),
        keras.layers.Dense(64, activation="relu"),
        keras.layers.Dense(1),
    ]
)
optimizer = keras.optimizers.Adam(3e-3)
optimizer.build(model.trainable_variables)


@tf.function
def train_step(xb, yb, step):
    ramp = tf.minimum(1.0, tf.cast(step, tf.float32) / 40.0)
    with tf.GradientTape() as tape:
        pred = model(xb, training=True)
        loss = tf.reduce_mean(tf.square(pred - yb)) + 0.01 * ramp * tf.reduce_mean(tf.abs(pred))
    grads = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=False))
    return loss


for step in range(28):
    idx = rng.integers(0, len(x), 64)
    xb, yb = tf.constant(x[idx]), tf.constant(y[idx])
    loss = train_step(xb, yb, step)
    if step % 10 == 0:
        print("step", step, "loss", float(loss))

print(f"result: {float(loss):.6f}")
