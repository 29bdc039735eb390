import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from speedgap.diagnosis import launch
from speedgap.diagnosis.containment import VARIABLE
from speedgap.diagnosis.containment.redirect import _Redirector
from speedgap.diagnosis.containment.shadow import Shadow
from speedgap.diagnosis.containment.writers import PYTHON
from speedgap.diagnosis.program import Program

WITHOUT_KERNEL = "from speedgap.diagnosis.containment import kernel; kernel.landlock_version = lambda: 0;"


@pytest.fixture(params=["overlay", "redirect", "redirect alone"])
def mode(request, monkeypatch):
    """The last is what macOS gets: no help from the kernel."""
    monkeypatch.setenv(VARIABLE, request.param.split()[0])
    if request.param == "redirect alone":
        monkeypatch.setattr(
            launch, "_START", launch._START.replace("from speedgap", f"{WITHOUT_KERNEL}from speedgap")
        )
    return request.param


def contents(folder):
    paths = sorted(folder.rglob("*"))
    return {
        path: (path.is_file() and path.read_bytes(), path.lstat().st_mode, path.lstat().st_mtime_ns)
        for path in paths
    }


def run_unharmed(script, tmp_path, mode):
    before = contents(tmp_path)
    with launch.launcher(print) as runs:
        run = runs.run(Program.load(script).plan("trial"))
        scratch = runs.scratch
    assert contents(tmp_path) == before and not os.path.exists(scratch)
    assert run.failure is None and run.finished
    if runs.mode != mode.split()[0]:
        pytest.skip("this system allows no overlay")
    return run


def test_python_writes_are_seen_by_the_script_alone(write, tmp_path, mode):
    for name in (
        "log.txt",
        "gone.txt",
        "old.txt",
        "runs/a/b.txt",
        "../outside.txt",
        "shell.txt",
        "worker.txt",
    ):
        write(name, "precious")
    Path("link").symlink_to(tmp_path / "outside.txt")
    script = write(
        "train.py",
        f"""
        import glob, gzip, multiprocessing, os, pathlib, shutil, sqlite3, tempfile

        def work():
            pathlib.Path("worker.txt").write_text("overwritten")

        if __name__ == "__main__":
            with open("log.txt", "a") as log:
                log.write("!")
            assert open("log.txt").read() == "precious!"
            pathlib.Path({str(tmp_path / "outside.txt")!r}).write_text("new")
            open("link", "a").write("er")
            assert open("../outside.txt").read() == "newer"
            os.remove("gone.txt")
            os.replace("old.txt", "moved.txt")
            os.chmod("log.txt", 0o600)
            shutil.rmtree("runs")
            os.makedirs("runs/c")
            shutil.copy("moved.txt", "runs/c")
            assert glob.glob("runs/**/*.txt", recursive=True) == ["runs/c/moved.txt"]
            assert not os.path.exists("gone.txt") and "old.txt" not in os.listdir()
            gzip.open("log.txt", "w").close()
            sqlite3.connect("runs/c/db").execute("create table t (x)")
            with tempfile.TemporaryDirectory() as folder:
                shutil.copy("moved.txt", folder)
            os.system("echo overwritten > shell.txt")
            for method in ("fork", "spawn"):
                worker = multiprocessing.get_context(method).Process(target=work)
                worker.start()
                worker.join()
                assert worker.exitcode == 0
            assert open("worker.txt").read() == "overwritten"
            os.chdir("runs/c")
            assert open("../../shell.txt").read() and open("moved.txt").read() == "precious"
        """,
    )
    run = run_unharmed(script, tmp_path, mode)
    assert ("echo overwritten" in "".join(run.notes)) == (mode == "redirect alone")


@pytest.mark.slow
def test_native_writers(write, tmp_path, mode):
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("needs TensorFlow")
    if mode == "redirect":
        pytest.skip("the same redirection is tested without the kernel behind it")
    names = "model.pt script.pt a.npy a.bin m.keras m.weights.h5 text ckpt/ckpt-1.index ckpt/checkpoint"
    for name in (*names.split(), "x.tfrecord", "export/saved_model.pb"):
        write(name, 'model_checkpoint_path: "ckpt-1"' if name == "ckpt/checkpoint" else "precious")
    with open("large.bin", "wb") as file:
        file.truncate(2**26 + 8)
    script = write(
        "train.py",
        """
        import keras, numpy as np, tensorflow as tf, torch

        torch.save(torch.ones(2), "model.pt")
        assert torch.load("model.pt").sum() == 2
        torch.jit.script(torch.nn.Linear(2, 2)).save("script.pt")
        torch.jit.load("script.pt")
        np.save("a.npy", np.ones(3))
        np.ones(3).tofile("a.bin")
        assert np.load("a.npy").sum() == np.fromfile("a.bin").sum() == 3
        np.memmap("large.bin")[:4] = 7
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.save("m.keras")
        model.save_weights("m.weights.h5")
        keras.models.load_model("m.keras").load_weights("m.weights.h5")
        value = tf.Variable(1.0)
        checkpoint = tf.train.Checkpoint(value=value)
        manager = tf.train.CheckpointManager(checkpoint, "ckpt", max_to_keep=1)
        manager.save(), manager.save()
        value.assign(2.0)
        checkpoint.restore(tf.train.latest_checkpoint("ckpt"))
        assert value.numpy() == 1
        tf.saved_model.save(checkpoint, "export")
        tf.io.write_file("text", "new")
        tf.io.TFRecordWriter("x.tfrecord").close()
        tf.summary.create_file_writer("logs").close()
        """,
    )
    run_unharmed(script, tmp_path, mode)


LINGERING = """
    import os, subprocess, sys, time

    open("checkpoint", "w").write("overwritten")
    if not os.fork():
        os.setsid()
        os.fork() and os._exit(0)
    time.sleep(600)
    """


def running_in(folder):
    return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder) and p.pid != os.getpid()]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, None])
def test_nothing_is_left_after_an_interruption_or_a_hang(write, ending):
    kept, script = write("checkpoint", "precious"), write("train.py", LINGERING)
    command = [sys.executable, "-m", "speedgap", "diagnose", script, "--timeout", "60" if ending else "1"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    while ending and process.poll() is None and len(running_in(script.parent)) < 3:
        time.sleep(0.05)
    if ending:
        process.send_signal(ending)
    said = process.communicate(timeout=60)[1]
    assert process.returncode == (130 if ending else 2) and "Traceback" not in said
    assert "Network calls" in said and (ending or ("seems to hang" in said and "time.sleep(600)" in said))
    assert kept.read_text() == "precious" and running_in(script.parent) == []


NAMES = st.sampled_from(["a", "b", "d", "d/a", "d/e", "d/e/a"])
ACTIONS = st.tuples(
    st.sampled_from(["w", "a", "x", "r", "mkdir", "remove", "rmdir", "list", "rename"]), NAMES, NAMES
)


@given(st.lists(ACTIONS, max_size=12))
def test_the_shadow_behaves_like_a_real_folder(tmp_path_factory, actions):
    real, guarded, scratch = (tmp_path_factory.mktemp("f") for _ in range(3))
    for folder in (real, guarded):
        (folder / "d").mkdir()
        for name in ("a", "d/a"):
            (folder / name).write_text(name)
    before, redirector = contents(guarded), _Redirector(Shadow(str(scratch), str(scratch / "files")))

    def redirected(function, *args):
        if function is os.listdir:
            return redirector.scan(function, *args)
        accesses = PYTHON["io" if function is open else "os"][function.__name__]
        return (
            redirector.translate(accesses, function, *args)
            if accesses
            else redirector.remove(function, *args)
        )

    def attempt(call, folder, action, name, other):
        try:
            if action == "list":
                return sorted(call(os.listdir, folder / name))
            if len(action) > 1:
                return call(getattr(os, action), folder / name, *[folder / other] * (action == "rename"))
            with call(open, folder / name, action) as file:
                return file.read() if action == "r" else file.write(other)
        except OSError:
            return "refused"

    for action in actions:
        if action[0] != "rename" or ((real / action[1]).is_file() and not (real / action[2]).is_dir()):
            assert attempt(redirected, guarded, *action) == attempt(lambda f, *args: f(*args), real, *action)
    assert contents(guarded) == before
