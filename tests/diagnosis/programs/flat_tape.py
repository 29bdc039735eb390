import keras
import tensorflow as tf

model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1)])
optimizer = keras.optimizers.Adam()
x = tf.random.normal((64, 8))
for step in range(250):
    target = x[:, :1] * (step % 2)
    with tf.GradientTape() as tape:  # eager-tape
        loss = tf.reduce_mean((model(x) - target) ** 2)
    gradients = tape.gradient(loss, model.trainable_weights)
    optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
print(loss.numpy())
