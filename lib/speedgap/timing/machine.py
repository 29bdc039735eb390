"""The hardware and software on which a record was measured."""

import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil
from threadpoolctl import threadpool_info

from speedgap.frameworks import usable_cores

_PACKAGES = (
    *("speedgap", "torch", "numpy", "numba", "tensorflow"),
    *("keras", "tensorflow-probability", "jax", "onnxruntime"),
)


@dataclass(frozen=True)
class Machine:
    processor: str
    cores: int
    threads: int
    memory_gb: int
    system: str
    gpu: str | None
    blas: dict[str, str]
    versions: dict[str, str]

    @property
    def label(self) -> str:
        processor = f"{self.processor}, {self.threads} of {self.cores} cores"
        return f"{self.gpu} with {processor}" if self.gpu else processor

    @property
    def name(self) -> str:
        """The label as a folder name."""
        return "-".join(re.findall("[a-z0-9]+", self.label.lower()))


def describe_machine(threads: int, device: str = "cpu") -> Machine:
    import torch

    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    torch_blas = re.search(r"BLAS_INFO=(\w+)", torch.__config__.show())
    blas = {"torch": torch_blas[1] if torch_blas else "unknown"}
    if device.startswith("cuda"):
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
        blas["torch on the GPU"] = "cuBLAS"
    for pool in threadpool_info():
        if pool["user_api"] == "blas" and "numpy" in pool["filepath"]:
            blas["numpy"] = f"{pool['internal_api']} {pool.get('architecture', '')}".strip()
    return Machine(
        processor=_processor(torch.cpu.get_capabilities().get("cpu_name") or platform.machine()),
        cores=len(usable_cores()),
        threads=threads,
        memory_gb=round(psutil.virtual_memory().total / 2**30),
        system=f"{platform.system()} {platform.machine()}",
        gpu=torch.cuda.get_device_name(device) if device.startswith("cuda") else None,
        blas=blas,
        versions=versions,
    )


def _processor(name: str) -> str:
    """Virtual machines give one name to many generations, so add the family and model to such a name."""
    cpuinfo = Path("/proc/cpuinfo")
    if re.search(r"\d", name) or not cpuinfo.exists():
        return name
    generation = re.search(r"cpu family\s*: (\d+)\nmodel\s*: (\d+)", cpuinfo.read_text())
    return f"{name} (family {generation[1]} model {generation[2]})" if generation else name
