"""Runs launch/slurm.sh out of time on a Slurm cluster of two hosts, and compares with one host.

It needs what two_hosts.py does, and Debian's slurmctld, slurmd, slurm-client and munge.
"""

import argparse
import os
import secrets
import sys
from pathlib import Path

from benchmarks.commands import DS_TRAIN, new_folder, timed
from benchmarks.resilience.namespaces import ADDRESSES, Host, linked_hosts, prepare_ssh
from benchmarks.resilience.soak import differences, logged_steps
from benchmarks.resilience.two_hosts import PROMPT, SCRIPT, wait_for

STEPS = 300  # they outlast the 30 seconds between Slurm's looks at the time
SETTINGS = ["bagel/tiny", f"train.steps={STEPS}", "log.every=1", PROMPT]
CLUSTER = """\
ClusterName=benchmark
SlurmctldHost=north
SlurmUser=root
AuthInfo=cred_expire=10
ProctrackType=proctrack/linuxproc
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurm-spool
NodeName=north,south CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


def start_slurm(hosts: list[Host], work: Path) -> None:
    names = {"localhost": "127.0.0.1"} | ADDRESSES
    (work / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
    (work / "munge.key").write_bytes(secrets.token_bytes(128))
    for host in hosts:
        host.run("mount", "--bind", "hosts", "/etc/hosts")
        host.run("mkdir", "/run/munge", "/run/slurm-state", "/run/slurm-spool")
        files = ["--log-file=/run/munge/log", "--seed-file=/run/munge/seed"]
        host.run("munged", "--force", f"--key-file={work / 'munge.key'}", *files)
        for daemon in ("slurmctld", "slurmd")[host is not hosts[0] :]:
            host.start(daemon, "-D", log=work / f"{daemon} on {host.name}.log")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default="runs/benchmark-slurm")
    work = new_folder(parser.parse_args().work)
    run, log, config = work / "run", work / "slurm-1.out", work / "slurm.conf"
    config.write_text(CLUSTER)
    paths = [prepare_ssh(work), Path(sys.executable).parent, os.environ["PATH"]]
    os.environ |= {"PATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1"}
    os.environ["SLURM_CONF"] = str(config)

    north, _ = hosts = linked_hosts(work)

    def is_idle() -> bool:
        return not any(host.training_processes() for host in hosts)

    try:
        start_slurm(hosts, work)
        script = SCRIPT.with_name("slurm.sh")
        north.run("sbatch", "--nodes=2", "--time=60", script, *SETTINGS, "run.dir=run")
        wait_for(lambda: logged_steps(run) > 0, log)
        north.run("scontrol", "update", "JobId=1", "TimeLimit=5")
        wait_for(is_idle, log)
        north.run("scontrol", "update", "JobId=1", "TimeLimit=60")
        print(f"stopped after step {(stopped := logged_steps(run))} of {STEPS}", flush=True)
        wait_for(lambda: logged_steps(run) > stopped, log)
        wait_for(is_idle, log)
    finally:
        for host in hosts:
            host.switch_off()

    timed(*DS_TRAIN, "train", *SETTINGS, "--nproc=2", f"run.dir={work / 'one'}", quiet=True)
    found = differences(run, work / "one")
    print(f"different from one host: {found or None}")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
