"""The agent's arithmetic, written once for both twins."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from speedgap.questions.actor import DISCOUNT, REWARD_WEIGHT, Batch
from speedgap.questions.weights import Weights, dense


def part(weights: Weights, name: str) -> Weights:
    return {key: value for key, value in weights.items() if key.split(".")[0] == name}


@dataclass(frozen=True)
class Formulas:
    """Each field is the framework's own function of that name."""

    relu: Callable[..., Any]
    softplus: Callable[..., Any]
    tanh: Callable[..., Any]
    exp: Callable[..., Any]
    clip: Callable[..., Any]
    concat: Callable[..., Any]
    sum: Callable[..., Any]
    mean: Callable[..., Any]
    stop_gradient: Callable[..., Any]

    def body(self, weights: Weights, network: str, x: Any) -> Any:
        hidden = self.relu(dense(weights, f"{network}.body.0", x))
        return self.relu(dense(weights, f"{network}.body.2", hidden))

    def heads(self, weights: Weights, network: str, s: Any) -> tuple[Any, Any]:
        hidden = self.body(weights, network, s)
        log_std = self.clip(dense(weights, f"{network}.log_std", hidden), -20.0, 2.0)
        return dense(weights, f"{network}.mean", hidden), log_std

    def log_jacobian(self, u: Any) -> Any:
        return 2.0 * (math.log(2.0) - u - self.softplus(-2.0 * u))

    def squash(self, mean: Any, log_std: Any, noise: Any) -> tuple[Any, Any]:
        u = mean + self.exp(log_std) * noise
        log_density = -0.5 * noise * noise - log_std - 0.5 * math.log(2 * math.pi)
        return self.tanh(u), self.sum(log_density - self.log_jacobian(u), -1)

    def act(self, weights: Weights, network: str, s: Any, noise: Any) -> tuple[Any, Any]:
        return self.squash(*self.heads(weights, network, s), noise)

    def value(self, weights: Weights, network: str, s: Any, a: Any) -> Any:
        features = self.body(weights, network, self.concat([s, a], -1))
        return self.sum(features * features, -1)

    def actor_loss(self, weights: Weights, s: Any, noise: Any) -> Any:
        action, log_p = self.act(weights, "actor", s, noise)
        return self.mean(log_p) + self.mean(action * action)

    def critic_loss(self, weights: Weights, batch: Batch, noise: Any) -> tuple[Any, Any]:
        """The loss, and the values that the actor's terms reuse."""
        s, a, r, done, s_next = batch
        a_next = self.act(weights, "actor_target", s_next, noise[0])[0]
        y = r + DISCOUNT * (1.0 - done) * self.value(weights, "critic_target", s_next, a_next)
        value = self.value(weights, "critic", s, a)
        error = value - self.stop_gradient(y)
        return self.mean(error * error), value

    def actor_terms(self, weights: Weights, batch: Batch, value: Any, noise: Any) -> tuple[Any, Any]:
        """The Lyapunov difference and the mean log-probability."""
        a_next = self.act(weights, "actor", batch.s_next, noise[1])[0]
        value_next = self.value(weights, "critic", batch.s_next, a_next)
        delta = self.mean(value_next - self.stop_gradient(value) + REWARD_WEIGHT * batch.r)
        return delta, self.mean(self.act(weights, "actor", batch.s, noise[2])[1])

    def multipliers(self, weights: Weights) -> tuple[Any, Any]:
        return self.clip(self.exp(weights["log_lambda"]), 0.0, 1.0), self.exp(weights["log_alpha"])
