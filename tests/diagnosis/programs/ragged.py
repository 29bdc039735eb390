import numpy as np
import tensorflow as tf

weights = [tf.Variable(tf.random.normal((8, 8))) for _ in range(6)]


def update(x):
    with tf.GradientTape() as tape:
        for weight in weights:
            x = tf.tanh(x @ weight)
        loss = tf.reduce_mean(x**2)
    for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
        weight.assign_sub(0.01 * gradient)
    return loss


update = tf.function(update)
for length in range(5, 40):
    loss = update(tf.constant(np.ones((length, 8), "float32")))  # retracing
print(float(loss))
