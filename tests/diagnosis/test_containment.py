"""The script changes no file, and leaves nothing behind."""

import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from containment_modes import GUARDED, KERNEL_ALONE, MODES, contents, run_contained, run_unharmed, use
from hypothesis import given
from hypothesis import strategies as st

from speedgap.diagnosis import launch
from speedgap.diagnosis.containment import kernel
from speedgap.diagnosis.containment.permissions import NoGuard
from speedgap.diagnosis.containment.redirect import _Redirector
from speedgap.diagnosis.containment.shadow import Shadow
from speedgap.diagnosis.containment.writers import PYTHON
from speedgap.diagnosis.program import Program


@pytest.fixture(params=MODES)
def mode(request, monkeypatch):
    return use(request.param, monkeypatch)


def only(*modes):
    return pytest.mark.parametrize("mode", modes, indirect=True)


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
            for method in ("fork", "spawn", "forkserver"):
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
    told = {"landlock": "was refused at train.py:", "nothing": "A command at train.py:"}.get(mode, "")
    assert told in "".join(run.notes) and "echo" not in "".join(run.notes) and bool(told) == bool(run.notes)


@pytest.mark.slow
@only("overlay", "landlock")
def test_native_writers(write, tmp_path, mode):
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("needs TensorFlow")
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


@only(*KERNEL_ALONE)
def test_no_system_call_changes_a_file(write, tmp_path, mode):
    write("data/a.txt", "precious")
    script = write(
        "train.py",
        """
        import ctypes, os, subprocess, tempfile

        c, folder = ctypes.CDLL(None), os.open("data", os.O_RDONLY)
        os.symlink(os.path.abspath("data/a.txt"), link := os.path.join(tempfile.mkdtemp(), "link"))
        opened = c.open(b"data/a.txt", os.O_RDONLY)
        c.fchmod(opened, 0), c.futimens(opened, None), c.fchmodat(folder, b"a.txt", 0, 0)
        c.chmod(b"/proc/self/fd/%d" % opened, 0)
        for path in (b"data/a.txt", link.encode()):
            c.chmod(path, 0), c.utime(path, None), c.truncate(path, 0), c.chown(path, 1, 1)
            c.setxattr(path, b"user.note", b"x", 1, 0), c.open(path, os.O_RDONLY | os.O_TRUNC)
        c.link(b"data/a.txt", link.encode() + b"2"), c.creat(link.encode() + b"2", 0o600)
        c.mkdirat(folder, b"new", 0o700), c.symlink(b"x", b"data/b"), c.mkfifo(b"data/c", 0o600)
        subprocess.run("chmod -R 0 data; touch data; mv data other; rm -rf data", shell=True)
        subprocess.run("cd $TMPDIR; echo true > own; chmod +x own; touch own; ./own", shell=True, check=True)
        """,
    )
    run_unharmed(script, tmp_path, mode)
    assert os.listxattr("data/a.txt") == []


@only("overlay", "landlock")
def test_links_archives_and_new_working_folders(write, tmp_path, mode):
    write("data/rows", "old")
    script = write(
        "train.py",
        """
        import os, shutil

        os.symlink("rows", "data/latest")
        shutil.copytree("data", "copy", symlinks=True)
        shutil.unpack_archive(shutil.make_archive("all", "gztar", "copy"), "unpacked")
        os.chdir("unpacked")
        print(os.getcwd(), os.readlink("latest"), open("latest").read(), open("../data/rows").read())
        """,
    )
    assert run_unharmed(script, tmp_path, mode).printed.decode() == f"{Path.cwd()}/unpacked rows old old\n"


@only("overlay")
def test_a_worker_that_is_never_joined_still_finishes(write, tmp_path, mode):
    script = write(
        "train.py",
        """
        import multiprocessing, time

        forking = multiprocessing.get_context("fork")
        idle = forking.Manager(), forking.Pool(1)
        forking.Process(target=lambda: (time.sleep(0.2), print("done"))).start()
        """,
    )
    assert run_unharmed(script, tmp_path, mode).printed == b"done\n"


def test_moves_listings_and_databases_behave_as_usual(write, tmp_path, mode):
    write("runs/deep/log.txt", "old")
    subprocess.run(
        [sys.executable, "-c", "import sqlite3; sqlite3.connect('a b').execute('create table t (x)')"]
    )
    unsaved = "(c := sqlite3.connect('../live')).executescript('pragma journal_mode=wal; create table t (x)')"
    subprocess.run([sys.executable, "-c", f"import os, sqlite3; {unsaved}; os._exit(0)"])
    script = write(
        "train.py",
        """
        import os, pathlib, pickle, sqlite3, subprocess, sys, tempfile
        from speedgap.diagnosis.containment import written_paths

        pickle.loads(pickle.dumps(os.rename))("runs", "runs_old")
        assert open("runs_old/deep/log.txt").read() == "old" and not os.path.exists("runs")
        os.replace(tempfile.mkstemp()[1], "runs_old/best.pt")
        assert list(pathlib.Path("runs_old").glob("*.pt")) == [pathlib.Path("runs_old/best.pt")]
        assert {entry.path for entry in os.scandir("runs_old")} == {"runs_old/best.pt", "runs_old/deep"}
        with tempfile.NamedTemporaryFile(dir=".") as file:
            assert os.path.exists(file.name)
        assert not os.path.exists(file.name)
        sqlite3.connect(pathlib.Path("a b").absolute().as_uri(), uri=True).execute("drop table t")
        assert not sqlite3.connect("file:a%20b?mode=ro", uri=True).execute("pragma table_info(t)").fetchall()
        subprocess.run([sys.executable, "-c", "import os; os.remove('train.py'); open('new', 'w')"])
        assert not os.path.exists("train.py")
        print(*map(os.path.relpath, written_paths()), sep=",")
        sqlite3.connect("../live").execute("select * from t")
        """,
    )
    assert run_unharmed(script, tmp_path, mode).printed == b"a b,new,runs_old/best.pt,runs_old/deep/log.txt\n"


@pytest.mark.parametrize(
    "fault",
    [
        "kernel.landlock_version = lambda: 0",
        "kernel.forbid_writes = lambda but: None",
        "seccomp.install = lambda *args, **options: None",
        "supervisor.Supervisor._is_writable = lambda *_: True",
        "seatbelt.is_here = lambda: True; seatbelt.enter = lambda setup: None",
    ],
)
def test_without_a_proved_guard_nothing_runs(write, monkeypatch, fault):
    use("landlock", monkeypatch, fault)
    script, told = write("train.py", "import posix; posix.mkdir('ran')"), []
    with (
        launch.launcher(told.append) as runs,
        pytest.raises(NoGuard, match=r"nothing was run.*--uncontained"),
    ):
        runs.run(Program.load(script).plan("trial"))
    assert not Path("ran").exists() and told == []


def test_an_overlay_that_fails_its_proof_is_not_used(write, monkeypatch):
    use("overlay", monkeypatch, "overlay._set_read_only = lambda *_: None")
    told = []
    with launch.launcher(told.append) as runs:
        run = runs.run(Program.load(write("train.py", "print(1)")).plan("trial"))
    assert run.printed == b"1\n" and runs.mode == "redirect" and len(told) == 1 and "redirected" in told[0]


@only("overlay", "landlock")
@pytest.mark.parametrize("writes", [False, True])
def test_a_large_map_is_copied_only_if_it_is_written(write, tmp_path, mode, writes):
    with open("large.bin", "wb") as file:
        file.truncate(2**26 + 8)
    script = write(
        "train.py",
        f"""
        import numpy as np
        from speedgap.diagnosis.containment import written_paths

        rows = np.memmap("large.bin")
        if {writes}:
            rows[:4] = 7
        print(np.memmap("large.bin", mode="r")[0], len(written_paths()))
        """,
    )
    assert run_unharmed(script, tmp_path, mode).printed == (b"7 1\n" if writes else b"0 0\n")


@only("overlay", "seatbelt")
def test_a_long_temporary_folder_with_staged_data(write, tmp_path, monkeypatch, mode):
    staged = write(f"{'t' * 90}/data/rows.csv", "precious").parent.parent
    monkeypatch.setenv("TMPDIR", str(staged))
    monkeypatch.setattr(tempfile, "tempdir", str(staged))
    script = write(
        "train.py",
        """
        import multiprocessing, os, shutil

        assert open(os.path.expandvars("$TMPDIR/data/rows.csv")).read() == "precious"
        open(os.path.expandvars("$TMPDIR/data/rows.csv"), "w").close()
        shutil.rmtree(os.path.expandvars("$TMPDIR/data"))
        print(multiprocessing.get_context("fork").Manager().list([1]))
        """,
    )
    assert run_contained(script, mode).printed == b"[1]\n"
    assert os.listdir(staged) == ["data"] and (staged / "data/rows.csv").read_text() == "precious"


def test_processes_and_shared_memory_end_with_the_run(write, mode):
    before = set(os.listdir("/dev/shm"))
    script = write(
        "train.py",
        f"""
        import multiprocessing, subprocess, sys
        from multiprocessing import shared_memory

        block = shared_memory.SharedMemory("speedgap-test-{os.getpid()}", True, 4096)
        lock = multiprocessing.get_context("spawn").Lock()
        print(lock._semlock.name[1:])
        waiting = [sys.executable, "-Sc", "import time; time.sleep(60)"]
        subprocess.Popen(waiting, env={{}}, start_new_session=True)
        """,
    )
    run = run_contained(script, mode)
    assert run.failure is None and running_in(script.parent) == []
    made = {f"speedgap-test-{os.getpid()}", f"sem.{run.printed.decode().strip()}"}
    assert not made & (set(os.listdir("/dev/shm")) - before)


@only(*KERNEL_ALONE)
def test_other_programs_and_their_shared_memory_are_left_alone(write, mode):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as kept, subprocess.Popen(["cat"], stdin=-1) as other:
        Path(kept.name).write_text("precious")
        script = write(
            "train.py", f"import os\nos.system('echo > {kept.name}; rm {kept.name}; kill {other.pid}')"
        )
        assert run_contained(script, mode).failure is None and Path(kept.name).read_text() == "precious"
        assert other.poll() is None or kernel.landlock_version() < 6


@only("overlay", pytest.param("seatbelt", marks=pytest.mark.slow))
def test_idle_pools_are_no_hang(write, tmp_path, mode):
    write("log.txt", "precious")
    script = write(
        "train.py",
        """
        from concurrent.futures import ThreadPoolExecutor
        from loky import get_reusable_executor

        def work(size):
            with open("log.txt", "w") as log:
                for number in range(size):
                    log.write(str(number))

        pool = ThreadPoolExecutor(2)
        pool.submit(abs, 1).result()
        get_reusable_executor(1).submit(work, 3).result()
        print(open("log.txt").read())
        """,
    )
    assert run_unharmed(script, tmp_path, mode).printed == b"012\n"


@pytest.mark.slow
@only(*GUARDED)
@pytest.mark.parametrize("sharing", ["file_descriptor", "file_system"])
def test_pytorchs_workers_and_joblib(write, tmp_path, mode, sharing):
    script = write(
        "train.py",
        f"""
        import joblib, numpy as np, torch

        torch.multiprocessing.set_sharing_strategy({sharing!r})
        if __name__ == "__main__":
            print(int(sum(x.sum() for x in torch.utils.data.DataLoader(torch.ones(8), 2, num_workers=1))))
            print(*joblib.Parallel(2)(joblib.delayed(len)(np.ones(2**18)) for _ in range(2)))
        """,
    )
    run = run_unharmed(script, tmp_path, mode)
    assert run.printed == b"8\n262144 262144\n" and run.notes == []


IN_A_NAMESPACE = """
    import os, subprocess, sys
    from pathlib import Path
    from speedgap.diagnosis import launch
    from speedgap.diagnosis.containment import kernel
    from speedgap.diagnosis.program import Program

    kernel.call("unshare", 0x20000)
    kernel.call("mount", None, "/", None, 0x44000, None)
    kernel.call("mount", "none", sys.argv[1], "tmpfs", 0, None)
    with launch.launcher(print) as runs:
        print(runs.run(Program.load(Path("train.py")).plan("trial")).failure, runs.mode)
    """
needs_root = pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="needs root on Linux")


@needs_root
@only("overlay")
@pytest.mark.parametrize("mount", ["drive", "../drive"])
def test_a_folder_that_holds_a_mount(write, tmp_path, mode, mount):
    write(f"{mount}/empty", "")
    write("../model.pt", "precious")
    write(
        "train.py",
        f"""
        try:
            for name in ("../model.pt", "log.txt", "{mount}/new"):
                open(name, "w").close()
        except OSError as error:
            raise RuntimeError(error.strerror) from None  # as native libraries do
        """,
    )
    driver = write("driver.py", IN_A_NAMESPACE)
    before = contents(tmp_path)
    done = subprocess.run([sys.executable, driver, mount], capture_output=True, text=True)
    assert done.stdout.endswith("None overlay\n") and contents(tmp_path) == before, done


@needs_root
@only("overlay")
def test_a_user_who_is_not_root(write, monkeypatch, mode):
    """Under folders of root's, which that user's overlay cannot copy."""
    # The run becomes that user only after its imports, since Python may lie where others cannot read.
    become = (
        "import os, encodings.ascii, speedgap.diagnosis.child.main, speedgap.diagnosis.containment.redirect;"
        "os.setgroups([]); os.setgid(12345); os.setuid(12345); kernel.call('prctl', 4, 1, 0, 0, 0)"
    )
    owning = "import subprocess, sys, os; link = os.environ['TMPDIR'];"
    owning += (
        "subprocess.run(['chown', '-R', '12345', os.environ['SPEEDGAP_SCRATCH'], os.path.dirname(link)]);"
    )
    use("overlay", monkeypatch, owning + become)
    with tempfile.TemporaryDirectory(dir="/tmp") as top:
        os.chmod(top, 0o755)
        for folder in ("users/me", "data/me"):
            os.makedirs(f"{top}/{folder}")
            os.chown(f"{top}/{folder}", 12345, 12345)
        monkeypatch.chdir(f"{top}/users/me")
        Path("train.py").write_text(
            "import os, socket\nassert os.system('echo > native') == 0 and os.getuid() == 12345\n"
            "open('../../data/me/model.pt', 'w').close()\n"
            "server = socket.create_server(('127.0.0.1', 0))\nsocket.socket().connect(server.getsockname())"
        )
        run_unharmed(Path("train.py"), Path(top), mode)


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


@pytest.mark.parametrize(
    "ending", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow), None]
)
def test_nothing_is_left_after_an_interruption_or_a_hang(write, ending):
    kept, script = write("checkpoint", "precious"), write("train.py", LINGERING)
    command = [sys.executable, "-m", "speedgap", "diagnose", script, "--timeout", "60" if ending else "1"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    while ending and process.poll() is None and len(running_in(script.parent)) < 4:
        time.sleep(0.05)
    if ending:
        process.send_signal(ending)
    said = process.communicate(timeout=60)[1]
    assert process.returncode == (130 if ending else 2) and "Traceback" not in said
    assert "no network" in said and (ending or ("seems to hang" in said and "time.sleep(600)" in said))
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
