"""A Lyapunov actor-critic's learning step, with the fixes marked.

python 05_gaussian_actor.py                 needs only PyTorch
python 05_gaussian_actor.py --accelerate    also needs speedgap
"""

import copy
import math
import sys
import time

import torch
from torch import nn
from torch.nn import functional as F

OBSERVATIONS, ACTIONS = 8, 3
TAU, DISCOUNT, REWARD_WEIGHT, TARGET_ENTROPY = 0.005, 0.999, 0.2, -3.0


def two_layers(inputs, width):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = two_layers(OBSERVATIONS, 64)
        self.mean, self.log_std = nn.Linear(64, ACTIONS), nn.Linear(64, ACTIONS)

    def sample(self, s):
        # FIX: no `Normal`, which checks its arguments each time that one is made.
        hidden = self.body(s)
        log_std = self.log_std(hidden).clamp(-20, 2)
        noise = torch.randn_like(log_std)
        return torch.addcmul(self.mean(hidden), log_std.exp(), noise), noise, log_std

    def forward(self, s):
        # FIX: the action alone. Two of a step's three calls never used their log-probability.
        return self.sample(s)[0].tanh()

    def mean_log_probability(self, s):
        u, noise, log_std = self.sample(s)
        terms = 2 * (u + F.softplus(-2 * u)) - 0.5 * noise.square() - log_std
        return terms.sum() / len(s) - ACTIONS * (math.log(4) + 0.5 * math.log(2 * math.pi))


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = two_layers(OBSERVATIONS + ACTIONS, 128)

    def forward(self, s, a):
        return self.body(torch.cat([s, a], dim=-1)).square().sum(-1)

    def frozen(self, s, a):
        # FIX: for the actor's loss, which would otherwise compute the critic's gradients for nothing.
        x = torch.cat([s, a], dim=-1)
        for layer in (self.body[0], self.body[2]):
            x = F.linear(x, layer.weight.detach(), layer.bias.detach()).relu()
        return x.square().sum(-1)


class Agent(nn.Module):
    def __init__(self, **adam_options):
        super().__init__()
        self.log_lambda = nn.Parameter(torch.tensor(math.log(0.99)))
        self.log_alpha = nn.Parameter(torch.tensor(math.log(0.99)))
        self.actor, self.critic = Actor(), Critic()
        self.actor_target = copy.deepcopy(self.actor).requires_grad_(False)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.mains = [*self.actor.parameters(), *self.critic.parameters()]
        self.targets = [*self.actor_target.parameters(), *self.critic_target.parameters()]

        def adam(weights, lr):  # FIX: fused, so that an update is one operation
            return torch.optim.Adam(weights, lr, fused=True, **adam_options)

        self.optimizers = {
            "log_lambda": adam([self.log_lambda], 3e-4),
            "log_alpha": adam([self.log_alpha], 1e-4),
            "actor": adam(self.actor.parameters(), 1e-4),
            "critic": adam(self.critic.parameters(), 3e-4),
        }

    def evaluate(self, batch):
        s, a, r, done, s_next = batch
        with torch.no_grad():
            y = r + DISCOUNT * (1 - done) * self.critic_target(s_next, self.actor_target(s_next))
        value = self.critic(s, a)
        delta = (self.critic.frozen(s_next, self.actor(s_next)) - value.detach() + REWARD_WEIGHT * r).mean()
        return delta, self.actor.mean_log_probability(s), F.mse_loss(value, y)

    def learn(self, batch):
        with torch.no_grad():
            torch._foreach_lerp_(self.targets, self.mains, 1 - TAU)  # FIX: one call for all the targets
        delta, log_p, critic_loss = self.evaluate(batch)
        # FIX: these two gradients are known without a backward pass.
        self.log_lambda.grad, self.log_alpha.grad = -delta.detach(), -(log_p.detach() + TARGET_ENTROPY)
        self.optimizers["log_lambda"].step()
        self.optimizers["log_alpha"].step()
        weight, temperature = self.log_lambda.detach().exp().clamp(0, 1), self.log_alpha.detach().exp()
        actor_loss = weight * delta + temperature * log_p
        self.optimizers["actor"].zero_grad()
        self.optimizers["critic"].zero_grad()
        (actor_loss + critic_loss).backward()  # FIX: one pass, since each loss reaches only its own network
        self.optimizers["actor"].step()
        self.optimizers["critic"].step()
        return actor_loss.detach(), critic_loss.detach()


if __name__ == "__main__":
    torch.manual_seed(0)
    learn = Agent().learn
    if "--accelerate" in sys.argv:
        import speedgap

        learn = speedgap.accelerate(learn)

    s, s_next = torch.randn(256, OBSERVATIONS), torch.randn(256, OBSERVATIONS)
    batch = s, torch.randn(256, ACTIONS).tanh(), torch.rand(256), (torch.rand(256) < 0.05).float(), s_next

    started = time.perf_counter()
    for _ in range(500):
        actor_loss, critic_loss = learn(batch)
    print(f"actor's loss {actor_loss.item():.4f} after 500 steps, in {time.perf_counter() - started:.2f} s")
