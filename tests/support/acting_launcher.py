"""Stands in for the launcher of a sweep's run, and trains nothing. It notes what it does in the file named by ACTS.

Its --desc says what to do once it has its cards: fail, interrupt or terminate the sweep, outlast-NAME to go on until
that run has ended, time-out once a run that is to wait for ever has begun to, and anything else to finish.
"""

import logging
import os
import signal
import sys
import time
from pathlib import Path

from dnnlib.child_process import linked_to_parent
from dnnlib.errors import RunError
from dnnlib.terminal import RUN_LOG
from training.events import Started

_SIGNALS = {"interrupt": signal.SIGINT, "terminate": signal.SIGTERM}


def main(link):
    ledger = Path(os.environ["ACTS"])
    with linked_to_parent(link) as send:
        config, _ = send("question", None)
        act = config.desc

        def note(words):
            with ledger.open("a") as file:
                print(act, words, file=file)

        def stop(*_):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            note("is stopped")
            sys.exit(143)

        signal.signal(signal.SIGTERM, stop)
        if config.max_time:
            logging.getLogger("training").warning(f"I have {config.max_time}")
        note("waits")
        if act == "wait":
            time.sleep(60)
        note("has cards")
        RUN_LOG.info("The plan")
        send("event", Started(Path(config.outdir), 0, ""))
        if act in _SIGNALS:
            os.kill(os.getppid(), _SIGNALS[act])
        deadline = time.monotonic() + 60
        awaited = "wait waits" if act == "time-out" else f"\n{act[8:]} ends" if act.startswith("outlast-") else ""
        while act in _SIGNALS or awaited not in ledger.read_text():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        note("ends")
        if act == "fail":
            send("error", RunError("It diverged.\nTry less."))
        else:
            send("result", (124 if act == "time-out" else 0, None))
