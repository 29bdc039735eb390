"""Trials change settings of the whole process and put them back, so only one thread makes them at a time."""

import os
import threading

TRIALS = threading.RLock()

if hasattr(os, "register_at_fork"):
    # The thread that holds it does not exist in the child.
    os.register_at_fork(after_in_child=TRIALS._at_fork_reinit)  # type: ignore[attr-defined]
