"""Question 5: a squashed Gaussian actor, and the Lyapunov actor-critic around it."""

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn import functional as F

OBSERVATIONS, ACTIONS = 8, 3
TAU, DISCOUNT, REWARD_WEIGHT, TARGET_ENTROPY = 0.005, 0.999, 0.2, -3.0
LEARNING_RATES = {"log_lambda": 3e-4, "log_alpha": 1e-4, "actor": 1e-4, "critic": 3e-4}


def _two_layers(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())


class Actor(nn.Module):
    # PyTorch's default, spelled out because using `torch.compile` anywhere switches the default off.
    validate = True

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.body = _two_layers(OBSERVATIONS, width)
        self.mean = nn.Linear(width, ACTIONS)
        self.log_std = nn.Linear(width, ACTIONS)

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.body(observations)
        std = self.log_std(hidden).clamp(-20, 2).exp()
        normal = Normal(self.mean(hidden), std, validate_args=self.validate)
        u = normal.rsample()
        log_jacobian = 2 * (math.log(2) - u - F.softplus(-2 * u))
        return torch.tanh(u), normal.log_prob(u).sum(-1) - log_jacobian.sum(-1)


class Critic(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.body = _two_layers(OBSERVATIONS + ACTIONS, width)

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        return self.body(torch.cat([observations, actions], dim=-1)).square().sum(-1)


class Batch(NamedTuple):
    s: Any
    a: Any
    r: Any
    done: Any
    s_next: Any


class Agent(nn.Module):
    def __init__(self, **adam_options: Any) -> None:
        super().__init__()
        self.log_lambda = nn.Parameter(torch.tensor(math.log(0.99)))
        self.log_alpha = nn.Parameter(torch.tensor(math.log(0.99)))
        self.actor, self.critic = Actor(), Critic()
        self.actor_target = copy.deepcopy(self.actor).requires_grad_(False)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.optimizers = {
            part: torch.optim.Adam(
                [weight for name, weight in self.named_parameters() if name.split(".")[0] == part],
                lr=learning_rate,
                **adam_options,
            )
            for part, learning_rate in LEARNING_RATES.items()
        }

    @torch.no_grad()
    def update_targets(self) -> None:
        for target, main in ((self.actor_target, self.actor), (self.critic_target, self.critic)):
            for old, new in zip(target.parameters(), main.parameters(), strict=True):
                old.mul_(TAU).add_((1 - TAU) * new)

    def evaluate(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The Lyapunov difference, the mean log-probability and the critic's loss."""
        s, a, r, done, s_next = batch
        with torch.no_grad():
            y = r + DISCOUNT * (1 - done) * self.critic_target(s_next, self.actor_target(s_next)[0])
        value = self.critic(s, a)
        delta = (self.critic(s_next, self.actor(s_next)[0]) - value.detach() + REWARD_WEIGHT * r).mean()
        return delta, self.actor(s)[1].mean(), F.mse_loss(value, y)

    def descend(self, part: str, loss: Tensor) -> None:
        self.optimizers[part].zero_grad()
        loss.backward()
        self.optimizers[part].step()

    def learn(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self.update_targets()
        delta, log_p, critic_loss = self.evaluate(batch)
        self.descend("log_lambda", -self.log_lambda * delta.detach())
        self.descend("log_alpha", -self.log_alpha * (log_p.detach() + TARGET_ENTROPY))
        weight, temperature = self.log_lambda.detach().exp().clamp(0, 1), self.log_alpha.detach().exp()
        actor_loss = weight * delta + temperature * log_p
        self.descend("actor", actor_loss)
        self.descend("critic", critic_loss)
        return actor_loss.detach(), critic_loss.detach()


def transitions(batch: int = 256, seed: int = 0, device: str = "cpu") -> Batch:
    generator = torch.Generator().manual_seed(seed)
    with torch.device("cpu"):  # so that every device gets the same numbers
        s, s_next = torch.randn(2, batch, OBSERVATIONS, generator=generator)
        a = torch.randn(batch, ACTIONS, generator=generator).tanh()
        r, chance = torch.rand(2, batch, generator=generator)
    return Batch(*(part.to(device, copy=True) for part in (s, a, r, (chance < 0.05).float(), s_next)))


def torch_noise(draws: int, batch: Batch) -> Any:
    """What PyTorch's next `draws` samples would use, for checking a twin."""
    samples = [torch.randn_like(batch.a) for _ in range(draws)]
    return torch.stack(samples).cpu().numpy()
