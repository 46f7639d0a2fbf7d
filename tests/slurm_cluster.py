"""A real Slurm of two nodes, both on this machine's loopback, with its own config and munge."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

SEARCH = f"{os.environ['PATH']}:/usr/sbin"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def until(condition, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)


@contextmanager
def slurm_cluster():
    """Yields the environment variables that point Slurm's commands at it."""
    programs = {
        name: shutil.which(name, path=SEARCH)
        for name in ("munged", "slurmctld", "slurmd", "sbatch")
    }
    if not all(programs.values()):
        pytest.skip("needs Slurm: apt-get install slurmctld slurmd slurm-client munge")
    with ExitStack() as stack:
        home = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-"))
        )  # short, for sockets
        home.chmod(0o755)
        (home / "key").write_bytes(os.urandom(128))
        (home / "key").chmod(0o600)
        controller, *ports = free_ports(3)
        nodes = "\n".join(
            f"NodeName=n{n} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs=4 "
            f"RealMemory=4000"
            for n, port in enumerate(ports)
        )
        (home / "slurm.conf").write_text(f"""
ClusterName=loopback
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={controller}
SlurmUser={getpass.getuser()}
SlurmdUser={getpass.getuser()}
AuthInfo=socket={home}/munge
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ReturnToService=2
{nodes}
PartitionName=main Nodes=n0,n1 Default=YES State=UP
""")
        variables = {"SLURM_CONF": str(home / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}
        environment = os.environ | variables
        log = stack.enter_context((home / "log").open("w"))

        def serve(name, *flags):
            daemon = subprocess.Popen(
                [programs[name], *flags], env=environment, stdout=log, stderr=log
            )
            stack.callback(stop, daemon)

        files = [
            f"--{flag}={home}/{name}"
            for flag, name in [
                ("socket", "munge"),
                ("key-file", "key"),
                ("pid-file", "munge.pid"),
                ("seed-file", "seed"),
            ]
        ]
        serve("munged", "--foreground", "--force", *files)
        until((home / "munge").exists, "munged", 30)
        serve("slurmctld", "-D")
        for node in ("n0", "n1"):
            serve("slurmd", "-D", "-N", node)

        def ask(*command):
            return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

        try:
            until(lambda: ask("sinfo", "-h", "-o", "%D %t").strip() == "2 idle", "the nodes", 60)
            yield variables
        except Exception as error:
            error.add_note((home / "log").read_text()[-4000:])
            raise
        finally:
            ask("scancel", "--signal=KILL", "--full", "--me")


def stop(daemon):
    for process in [*psutil.Process(daemon.pid).children(recursive=True), daemon]:
        process.kill()
    daemon.wait()
