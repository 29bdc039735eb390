"""Models from elsewhere, through every tool. The pretrained ones are downloaded from Hugging Face."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.diagnosis import ask, verdict
from speedgap import Variant, accelerate, check_equal, compare, count_work, profile
from speedgap.display import duration, quantity

HEADER = ("Model", "Eager", "accelerate (95%)", "Matrix work", "count_work", "profile", "diagnose", "Verdict")


def encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 3)
    return model, torch.randn(16, 48, 128), lambda x: model(x)


def resnet():
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")
    return model, torch.randn(8, 3, 96, 96), lambda x: model(x).logits


def gpt():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return model, torch.randint(50_000, (2, 48)), lambda x: model(x).logits


MODELS = {"TransformerEncoder": encoder, "ResNet-18": resnet, "DistilGPT-2": gpt}


def step(name, training, wrap=lambda f: f):
    torch.manual_seed(0)
    model, batch, forward = MODELS[name]()
    model.train(training)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def train(x):
        optimizer.zero_grad()
        loss = (forward(x) - 1).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    call = wrap(train if training else torch.no_grad()(forward))
    return Variant(partial(call, batch), state=lambda: list(model.parameters()))


def _timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def _counted_by_pytorch(call):
    """Its counter has no formula for the CPU's fused attention, so that is spelt out."""
    torch.backends.mha.set_fastpath_enabled(False)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        call()
    torch.backends.mha.set_fastpath_enabled(True)
    return counter.get_total_flops()


def _row(name, training):
    eager = step(name, training)
    variants = {"eager": eager, "speedgap": step(name, training, accelerate)}
    result = compare(variants, check=partial(check_equal, rtol=1e-3, atol=1e-5), steps=6, seed=0, rounds=15)
    work, counting = _timed(count_work, eager.call)
    _, profiling = _timed(profile, eager.call, "torch")
    with tempfile.TemporaryDirectory() as folder:
        script = f"from benchmarks.models import step\ncall = step({name!r}, {training}).call\n"
        Path(folder, "train.py").write_text(f"{script}for _ in range(10_000):\n    call()\n")
        answer, diagnosing = ask(Path(folder), "diagnose", "train.py", "--no-fix")
    ratio = result.ratio("speedgap")
    checks = {
        "results": result["speedgap"].status == "verified",
        "level": ratio and ratio.estimate >= 0.95,
        "count": work.matrix_flops == _counted_by_pytorch(eager.call),
        "findings": not answer["findings"] and answer["step"]["matrix_flops"] == work.matrix_flops,
    }
    return (
        f"{name}, {'training' if training else 'inference'}",
        duration(result["eager"].median),
        str(ratio),
        quantity(work.matrix_flops, "FLOP"),
        *map(duration, (counting, profiling, diagnosing)),
        verdict(**checks),
    )


def rows():
    os.environ["PYTHONPATH"] = str(Path(__file__).parent.parent)
    return [_row(name, training) for name in MODELS for training in (False, True)]
