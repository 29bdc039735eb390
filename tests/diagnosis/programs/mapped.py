import numpy as np
import torch

frames = [np.random.rand(400).astype("float32") for _ in range(64)]
for _ in range(150):
    now, later = map(torch.FloatTensor, (frames[:32], frames[32:]))  # list-to-tensor
    change = (later - now).square().mean()
