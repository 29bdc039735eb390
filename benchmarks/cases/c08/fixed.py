import keras
import numpy as np


class Cart:
    def __init__(self, rng):
        self.rng = rng

    def reset(self):
        self.state = self.rng.uniform(-0.5, 0.5, 4).astype("float32")
        return self.state

    def step(self, action):
        pos, vel, angle, spin = self.state
        push = 0.1 if action == 1 else -0.1
        self.state = np.array([pos + 0.1 * vel, vel + push, angle + 0.1 * spin, spin - push], dtype="float32")
        return self.state, float(1.0 - abs(self.state[0]))


class Agent:
    def __init__(self, rng):
        self.rng = rng
        self.model = keras.Sequential(
            [
                keras.Input((4,)),
                keras.layers.Dense(24, activation="relu"),
                keras.layers.Dense(24, activation="relu"),
                keras.layers.Dense(2),
            ]
        )
        self.model.compile(optimizer=keras.optimizers.SGD(0.05), loss="mse")

    def values(self, state):
        return self.model(state[None, :], training=False).numpy()[0]

    def learn(self, env, episodes=4, horizon=16):
        for episode in range(episodes):
            state, states, targets, total = env.reset(), [], [], 0.0
            for _ in range(horizon):
                q = np.array(self.values(state))
                action = int(self.rng.integers(2)) if self.rng.random() < 0.3 else int(q.argmax())
                states.append(state)
                state, reward = env.step(action)
                q[action] = reward
                targets.append(q)
                total += reward
            loss = self.model.train_on_batch(np.stack(states), np.stack(targets))
            print(f"episode {episode} return {total:.2f} loss {float(loss):.4f}")
        return float(loss)


if __name__ == "__main__":
    keras.utils.set_random_seed(7)
    rng = np.random.default_rng(7)
    print(f"result: {Agent(rng).learn(Cart(rng)):.6f}")
