"""The life of one rank's process."""

import os
import shutil
import signal
import sys
import threading
import traceback
from pathlib import Path

from dnnlib.errors import InputError, ReportedError, ran_out_of_memory
from training.data.loader import Loader
from training.mailbox import Mailbox


def main(mailbox_folder: str, number: str) -> None:
    mailbox, rank = Mailbox(Path(mailbox_folder)), int(number)
    try:
        job = mailbox.job()
        loads = rank == job.local_ranks[0] and not job.trial
        loader = Loader(job.dataset, job.computing.workers or 1) if loads else None  # forks, so before any thread
        threading.Thread(target=_exit_with_launcher, args=(mailbox,), daemon=True).start()
        if job.trial:
            from training.trial import try_card

            mailbox.post_result(try_card(job, job.trial))
            return

        from training.loop import run_rank  # and torch with it

        # Until here SIGTERM simply ends the process: there is nothing to save.
        stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda number, frame: stop.set())
        run_rank(job, rank, loader, mailbox, stop)
        if stop.is_set():
            mailbox.post_stop()
        if loader:
            loader.close()
    except Exception as error:
        # Posted while the connections are still open, so that it is older than the reports of the peers.
        mailbox.post_failure(rank, _describe(error), isinstance(error, InputError))
        sys.stdout.flush()
        os._exit(1)  # an orderly exit could wait for ever on a collective


def _describe(error: Exception) -> str:
    if isinstance(error, ReportedError):
        return str(error)
    if "NCCL" in str(error):  # its "out of memory" is seldom about the batch
        return f"{error}\nNCCL_DEBUG=INFO shows more. In Docker, NCCL needs --shm-size=1g."
    if "Connection" in str(error) and "peer" in str(error):  # Gloo's words; on this machine the peer is blamed instead
        return "it lost contact with another rank. On several machines, see the other nodes' output."
    if ran_out_of_memory(error):
        return "it ran out of memory. A smaller --batch-gpu needs less and gives the same result; so may --nobench 1."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}{f': {error.filename}' if error.filename else ''}."
    return "\n" + "".join(traceback.format_exception(error)).rstrip()


def _exit_with_launcher(mailbox: Mailbox) -> None:
    os.read(0, 1)
    shutil.rmtree(mailbox.folder, ignore_errors=True)
    os._exit(1)
