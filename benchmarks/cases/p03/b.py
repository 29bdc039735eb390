import itertools

import numpy as np


class Critic:
    def __init__(self, rng, sizes=(128, 512, 512, 1), lr=0.01):
        self.w = [
            rng.uniform(-(a**-0.5), a**-0.5, (a, b)).astype(np.float32) for a, b in itertools.pairwise(sizes)
        ]
        self.b = [np.zeros(b, np.float32) for b in sizes[1:]]
        self.lr = lr

    def learn(self, states, returns):
        acts = [states]
        for w, b in zip(self.w[:-1], self.b[:-1], strict=False):
            acts.append(np.maximum(acts[-1] @ w + b, 0))
        error = acts[-1] @ self.w[-1] + self.b[-1] - returns
        delta = 2 * error / len(error)
        for k in reversed(range(len(self.w))):
            grad_w, grad_b = acts[k].T @ delta, delta.sum(0)
            if k:
                delta = (delta @ self.w[k].T) * (acts[k] > 0)
            self.w[k] -= self.lr * grad_w
            self.b[k] -= self.lr * grad_b
        return float((error**2).mean())


critic = Critic(np.random.default_rng(0))
rng = np.random.default_rng(43)
for _iteration in range(90):
    states = rng.standard_normal((512, 128), dtype=np.float32)
    loss = critic.learn(states, np.tanh(states[:, :1] - states[:, 1:2]))
print(f"result: {loss:.6f}")
