import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(41)
labels = rng.integers(0, 10, 512)
images = (rng.normal(size=(512, 3, 32, 32)) + 0.3 * rng.normal(size=(10, 3, 1, 1))[labels]).astype("float32")

keras.utils.set_random_seed(41)
model = keras.Sequential(
    [
        keras.Input((32, 32, 3)),
        layers.Conv2D(32, 3, 2, padding="same", activation="relu"),
        layers.Conv2D(64, 3, padding="same", activation="relu"),
        layers.Conv2D(64, 3, padding="same", activation="relu"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(10),
    ]
)
model.compile(keras.optimizers.Adam(1e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
history = model.fit(images.transpose(0, 2, 3, 1), labels, batch_size=32, epochs=3, shuffle=False, verbose=2)
print(f"result: {history.history['loss'][-1]:.6f}")
