"""Random Python around a training step. Whether it is compiled or not, it leaves what eager calls leave."""

import contextlib
import io
import linecache
import os
import random

import pytest
import torch
from twins import everything_in, run_twins

SETUP = """
import collections, math, random, types
import numpy as np, torch
model = torch.nn.Linear(3, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)
state = types.SimpleNamespace(count=0, rate=0.5, average=torch.zeros(()), array=np.ones(3), items=[1.0, 2.0])
table, recent = {"a": 1.0, "b": 2.0}, collections.deque([0.5], maxlen=3)
log, total, steps = [], torch.zeros(3), 0
alias, rows = state.items, [0, 1]
def helper(value, scale=2.0, *more, bound=state.items):
    return value * scale + len(more) + bound[0]
def step(x, n, rows=rows):
    global steps
    a, b, t, local = 1.0, n, x, [0.5]
    optimizer.zero_grad()
    loss = model(x).square().mean()
"""
NUMBERS = [
    "a",
    "b",
    "n",
    "steps",
    "0.25",
    "3",
    "state.count",
    "state.rate",
    "alias[0]",
    "state.items[-1]",
    "recent[0]",
    "local[-1]",
    "rows[0]",
    "len(log)",
    "len(local)",
    "table['a']",
    "table.get('c',0.5)",
    "sum(recent)",
    "max(alias)",
    "random.random()",
    "loss.item()",
    "float(total[0])",
    "t.sum().item()",
    "float(state.array[1])",
    "float(state.average)",
    "float(np.mean(state.items))",
    "float(np.random.rand())",
    "sum(table.values())",
    "random.choice(alias)",
    "({number} + {number})",
    "({number} * 0.5)",
    "math.tanh({number})",
    "min({number}, {number})",
    "helper({number})",
    "(lambda v: v - a)({number})",
    "sum([v * 0.1 for v in {sequence}])",
    "({number} if {test} else {number})",
    "abs({number})",
    "({number} or 1.0)",
]
TENSORS = [
    "x",
    "t",
    "total",
    "x[rows].sum(0)",
    "torch.randn(3)",
    "model.weight.detach()[0]",
    "state.average",
    "({tensor} * {number}).tanh()",
    "({tensor} + {tensor})",
    "({number} - {tensor})",
    "pow({tensor}, 2).sin()",
    "torch.as_tensor(state.array).float()",
    "torch.tensor([{number}, a, 1.0], dtype=torch.float32)",
]
TESTS = [
    "n > 100",
    "steps % 7",
    "state.rate > 0",
    "'c' in table",
    "t.sum() > -40",
    "log",
    "alias is state.items",
]
SEQUENCES = ["alias", "local", "recent", "table.values()", "range(2)", "state.items[:2]", "(a, b)"]
STATEMENTS = [
    "a = math.tanh({number})",
    "a, b = b, {number}",
    "b += 1",
    "t = x * 0 + {tensor}",
    "steps += 1",
    "state.count += 1",
    "state.rate = math.sin({number})",
    "state.average = {tensor}.mean()",
    "alias[0] = math.cos({number})",
    "state.items = [a, math.tanh({number})]",
    "recent.append(math.tanh({number}))",
    "table['c'] = math.tanh({number})",
    "table['a'] *= 0.9",
    "local.append({number})",
    "local += [a]",
    "log.append({number})",
    "log.append({tensor}.sum())",
    "log.append(dict(a=a, t=t))",
    "log.append(local)",
    "total.add_({tensor}.mean().tanh())",
    "total[0] = math.tanh({number})",
    "state.array = state.array * 0.9",
    "loss = loss * (1 + math.tanh({number}) / 2)",
    "loss = loss + (model(x) * {tensor}.mean().tanh()).mean()",
    "print(n, steps, len(log))",
    "print('%d' % (t > 0).sum(), f'{{state.count:03}}')",
    "rows[1] = n % 4",
    "if {test}:\n{block}",
    "if {test}:\n{block}\nelse:\n{block}",
    "for v in list({sequence})[:2]:\n{block}",
    "try:\n    a = 1 / (n - 7)\nexcept ZeroDivisionError:\n{block}",
    "try:\n{block}\nfinally:\n    steps += 1",
]
BETWEEN_CALLS = [
    "state.rate = -state.rate",
    "state.items = [3.0, 4.0, 5.0]",
    "alias[0] = 7.0",
    "rows[0] = 2",
    "steps = 70",
    "table.pop('c', None)",
    "table['a'] = 3",
    "log = []",
    "state.array[1] = 4",
    "state.array = total.numpy()",
    "total = torch.ones(3)",
    "helper.__defaults__ = (0.5,)",
    "recent.append(2)",
    "state.average = total[1]",
]


class Writer(dict):
    """Fills each field of a template with a random piece of its kind."""

    def __init__(self, seed):
        self.random, self.depth = random.Random(seed), 0

    def __missing__(self, kind):
        if kind == "block":
            lines = "\n".join(self["statement"] for _ in range(self.random.randint(1, 2)))
            return "\n".join(f"    {line}" for line in lines.splitlines())
        choices = {"number": NUMBERS, "tensor": TENSORS, "test": TESTS, "sequence": SEQUENCES}.get(
            kind, STATEMENTS
        )
        self.depth += 1
        text = self.random.choice([x for x in choices if self.depth < 4 or "{" not in x]).format_map(self)
        self.depth -= 1
        return text


def check(seed):
    writer = Writer(seed)
    body = [writer["block"], writer["block"], "    loss.backward()\n    optimizer.step()", writer["block"]]
    body[-1] = body[-1].replace("loss = ", "_ = ").replace("model(x)", "x")
    source, name = (
        SETUP + "\n".join(body) + "\n    return a, b, t, local, loss.detach()\n",
        f"program{seed}.py",
    )
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    changes = {writer.random.randrange(4, 10): writer.random.choice(BETWEEN_CALLS) for _ in range(2)}

    def program(wrap):
        exec(compile(source, name, "exec"), names := {"__name__": "program"})
        step, results = wrap(names["step"]), []
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            for call in range(10):
                exec(changes.get(call, ""), names)
                results.append(step(torch.randn(4, 3), call))
        python = [names[key] for key in ("table", "log", "total", "steps", "alias", "rows")]
        held = vars(names["state"]), list(names["recent"]), everything_in(names["model"], names["optimizer"])
        return results, python, held, printed.getvalue()

    try:
        explanation = run_twins(program, eager_calls=None, rtol=1e-3, atol=1e-5)
        assert "wrong:" not in repr(explanation) and "trial run raised" not in repr(explanation), explanation
    except Exception as error:
        error.add_note(f"{source[len(SETUP) :]}\nbetween calls: {changes}")
        raise
    return explanation


def test_a_few_programs():
    assert sum(check(seed).eager_calls < 10 for seed in range(12)) >= 6


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12, 12 + int(os.environ.get("SPEEDGAP_SEEDS", "90"))))
def test_many_programs(seed):
    check(seed)
