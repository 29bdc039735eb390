import subprocess
import sys

# In a process of its own, since the script's side of diagnosis wraps Python's imports.
SCRIPT = """
    import threading, time
    from speedgap.diagnosis.child import frames

    def first():
        sum(range(50))

    def second():
        sum(range(50))

    def look():
        while len(stacks) < 20:
            stacks.append(tuple(site.line for site in frames.walk_main_thread()[0]))

    stacks = []
    place = frames.place
    frames.place = lambda *args: time.sleep(0.001) or place(*args)  # the main thread runs on meanwhile
    threading.Thread(target=look).start()
    while len(stacks) < 20:
        first()
        second()
    real = [(19, 4), (19, 5), (20, 7), (20, 8)]
    print([stack for stack in stacks if len(stack) == 2 and stack not in real])
    """


def test_a_sample_is_of_one_instant(write):
    done = subprocess.run(
        [sys.executable, write("busy.py", SCRIPT)], capture_output=True, text=True, check=True
    )
    assert done.stdout == "[]\n"
