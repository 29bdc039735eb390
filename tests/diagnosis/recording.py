"""Watched runs of the scripts in programs/, kept so that no test depends on what a sampler happens to see.

After changing a program, or what is recorded of a run, record again:

    python tests/diagnosis/recording.py [NAME ...]
"""

import gzip
import hashlib
import json
import re
import sys
from contextlib import chdir
from itertools import pairwise
from pathlib import Path

from pydantic import TypeAdapter

from speedgap.diagnosis.diagnose import watch
from speedgap.diagnosis.evidence import Evidence
from speedgap.diagnosis.launch import launcher
from speedgap.diagnosis.program import Program
from speedgap.diagnosis.records import Observation

PROGRAMS, RECORDINGS = (Path(__file__).resolve().parent / name for name in ("programs", "recordings"))
NAMES = sorted(path.stem for path in PROGRAMS.glob("*.py"))
FOLDER = "{programs}"
MOST_SAMPLES, MOST_TIMED_PASSES = 200, 64
ADAPTER = TypeAdapter(Observation)


def files_of(name):
    script = PROGRAMS / f"{name}.py"
    return [script, *sorted((PROGRAMS / "package").glob("*.py")) * ("from package" in script.read_text())]


def fingerprint(name):
    return hashlib.sha256("".join(file.read_text() for file in files_of(name)).encode()).hexdigest()[:16]


def thinned(run):
    """Each sample that is kept stands for the time of those before it."""
    stride = len(run.samples) // MOST_SAMPLES + 1
    bounds = pairwise(range(0, len(run.samples) + 1, stride))
    run.samples = [
        run.samples[end - 1]._replace(seconds=sum(sample.seconds for sample in run.samples[start:end]))
        for start, end in bounds
    ]
    for loop in run.loops:
        loop.timed = loop.timed[: -1 : len(loop.timed) // MOST_TIMED_PASSES + 1] + loop.timed[-1:]
    run.printed, run.notes = b"", []
    return run


def record(name):
    with chdir(PROGRAMS), launcher(lambda _: None) as runs:
        run = watch(Program.load(Path(f"{name}.py")), runs).run
    content = {"fingerprint": fingerprint(name), "run": ADAPTER.dump_python(thinned(run), mode="json")}
    text = json.dumps(content).replace(json.dumps(str(PROGRAMS))[1:-1], FOLDER)
    text = re.sub(r'"/[^"]*/', '"', text)  # a library's file keeps only its name
    text = re.sub(r"(?<=[\[ ])\d+\.\d{7,}(e-\d+)?", lambda number: f"{float(number[0]):.6g}", text)
    (RECORDINGS / f"{name}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def stored(name):
    return gzip.decompress((RECORDINGS / f"{name}.json.gz").read_bytes()).decode()


def _hashable(value):
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def replay(name, folder=PROGRAMS):
    """The recorded run, as if of the copy of the program in this folder."""
    content = json.loads(stored(name).replace(FOLDER, json.dumps(str(folder))[1:-1]))
    assert content["fingerprint"] == fingerprint(name), f"{name} has changed: record it again"
    run = ADAPTER.validate_python(content["run"])
    for event in run.events:
        event.detail = _hashable(event.detail)
    return Evidence(Program.load(folder / f"{name}.py"), run)


if __name__ == "__main__":
    RECORDINGS.mkdir(exist_ok=True)
    for each in sys.argv[1:] or NAMES:
        record(each)
        print("recorded", each, flush=True)
