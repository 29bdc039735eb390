import keras
import numpy as np

model = keras.Sequential([keras.Input((512,)), *(keras.layers.Dense(n, "relu") for n in (1024, 1024, 1))])
model.compile("sgd", "mse")
x = np.random.default_rng(0).random((4096, 512), dtype=np.float32)
model.fit(x, x[:, :1], batch_size=512, epochs=8, validation_split=0.125, verbose=0)
print(model.predict(x[:2], verbose=0))
