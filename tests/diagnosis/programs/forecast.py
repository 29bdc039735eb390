import numpy as np
from tensorflow import keras

model = keras.Sequential([keras.Input((12,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(1)])
series = list(np.sin(np.arange(12.0)))
while len(series) < 52:
    window = np.array([series[-12:]], "float32")
    series.append(model.predict(x=window, verbose=0).item())  # predict-in-loop
print(series[-1])
