"""The manual's sbatch script, under a real Slurm of one node that listens on loopback. It needs root."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.commands import SPECK, eventually, last_digest, manifest, train, write_images
from training.rundir.checkpoint import newest_checkpoint

SCRIPT = ROOT / "examples" / "requeue.sbatch"
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
SlurmUser=root
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:2
PartitionName=all Nodes=node Default=YES
"""


@pytest.fixture
def slurm(tmp_path):
    """Returns a function that runs one of Slurm's commands, and returns what that prints."""
    if os.geteuid() or not shutil.which("slurmctld"):
        pytest.skip("needs Slurm and root")
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = one.getsockname()[1], other.getsockname()[1]
    host = socket.gethostname().partition(".")[0]
    (tmp_path / "slurm.conf").write_text(CONFIGURATION.format(host=host, ports=ports, home=tmp_path))
    (tmp_path / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"SLURM_CONF": str(tmp_path / "slurm.conf"), "PATH": path}

    def run(*command):
        return subprocess.run(command, env=env, cwd=ROOT, text=True, capture_output=True, timeout=60).stdout.strip()

    daemons = [subprocess.Popen(command.split(), env=env) for command in ("slurmctld -D", "slurmd -D -N node")]
    try:
        assert eventually(lambda: run("sinfo", "--noheader", "--format=%T") == "idle")
        yield run
    finally:
        run("scancel", "--partition=all")
        eventually(lambda: not run("squeue", "--noheader"), 40)
        for daemon in daemons:
            daemon.kill()
            daemon.wait()


def test_the_manual_shows_the_script():
    assert SCRIPT.read_text() in (ROOT / "docs/guides/cluster.md").read_text()


@pytest.mark.thorough
def test_a_job_requeues_itself_until_its_run_has_finished_and_saves_when_it_is_cancelled(slurm, tmp_path):
    flags = ("--data", write_images(tmp_path / "images", range(12)), *SPECK, "--gpus", "cpu", "--kimg", "0.012")
    log = tmp_path / "job.out"

    def submit(*more):
        return slurm("sbatch", "--parsable", f"--output={log}", SCRIPT, *flags, "--outdir", tmp_path / "runs", *more)

    def has_ended(job, words):
        return eventually(lambda: words in slurm("scontrol", "show", "job", job), 240)

    job = submit("--max-time", "1s")  # so that each start makes one step
    assert has_ended(job, "JobState=COMPLETED") and has_ended(job, "Restarts=2"), log.read_text()
    folder = tmp_path / "runs" / "faces"
    assert [plan["step"] for plan in manifest(folder)["plans"]] == [0, 1, 2]
    assert last_digest(folder) == last_digest(train(tmp_path / "calm", *flags, "--in-process"))

    job = submit("--kimg", "99", "--tick", "0.004")
    assert eventually(lambda: "tick 4" in log.read_text())
    slurm("scancel", job)
    assert has_ended(job, "JobState=CANCELLED") and eventually(lambda: "(SIGTERM)" in (folder / "log.txt").read_text())
    assert newest_checkpoint(folder)[0].step == last_digest(folder)[0] > 4
