"""Trains on two hosts by each way of launching, breaks them, and compares with one host.

The hosts are Linux namespaces, so it needs root, and Debian's pdsh, openssh-server and iproute2.
"""

import argparse
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.commands import DS_TRAIN, new_folder, timed
from benchmarks.resilience.namespaces import ADDRESSES, Host, linked_hosts, prepare_ssh
from benchmarks.resilience.soak import differences, logged_steps

SCRIPT = Path(__file__).absolute().parents[2] / "launch/multinode.sh"
METHODS = ("deepspeed", "pdsh", "no_ssh")  # the stock launcher, and both ways of the script
STEPS, STEPS_BEFORE_A_FAULT, DEADLINE_SECONDS = 100, 12, 180
SETTINGS = [f"train.steps={STEPS}", "checkpoint={every: 5, keep: 2}", "run.silent_seconds=10"]
SETTINGS += ["log.every=1"]
PROMPT = """sample.prompts=["it's $HOME `id` {a,b} 100%h; *"]"""  # no far shell may touch it

Fault = Callable[[Host, Host, list[psutil.Popen]], None]


def terminate_launcher(_: Host, __: Host, scripts: list[psutil.Popen]) -> None:
    scripts[0].children()[0].terminate()


FAULTS: dict[str, Fault] = {
    "SIGTERM to the launcher": terminate_launcher,
    "the second host killed": lambda _, south, __: south.switch_off(),
    "the link cut": lambda _, south, __: south.run("ip", "link", "set", "wire", "down"),
    "the first host killed": lambda north, _, __: north.switch_off(),
}


def wait_for(condition: Callable[[], bool], log: Path) -> float:
    started = time.monotonic()
    while not condition():
        if time.monotonic() - started > DEADLINE_SECONDS:
            sys.exit(f"The hosts hang. See {log}.")
        time.sleep(0.1)
    return time.monotonic() - started


def launch(hosts: list[Host], method: str, log: Path) -> list[psutil.Popen]:
    recipe = ["bagel/tiny", *SETTINGS, f"run.dir={method}"]
    if method == "deepspeed":
        stock = ["deepspeed", "--hostfile", "hostfile", "--master_addr", ADDRESSES["north"]]
        return [hosts[0].start(*stock, "--module", "ds_train.train", "--recipe", *recipe, log=log)]
    command = [SCRIPT, "hostfile", *recipe, PROMPT]
    if method == "pdsh":
        return [hosts[0].start(*command, log=log)]
    return [host.start("env", f"NODE_RANK={n}", *command, log=log) for n, host in enumerate(hosts)]


def attempt(work: Path, method: str, fault: str | None) -> bool:
    """Returns whether it ended as it should."""
    log, run = work / f"{method}, {fault or 'to the end'}.log", work / method
    hosts = linked_hosts(work)
    try:
        goal = logged_steps(run) + STEPS_BEFORE_A_FAULT
        scripts = launch(hosts, method, log)
        if fault is None:
            return all(script.wait(DEADLINE_SECONDS) == 0 for script in scripts)
        wait_for(lambda: logged_steps(run) >= goal, log)
        processes = [process for host in hosts for process in host.training_processes()]
        FAULTS[fault](*hosts, scripts)
        seconds = wait_for(lambda: not any(map(psutil.Process.is_running, processes)), log)
    finally:
        for host in hosts:
            host.switch_off()
    said = re.findall(r"(?:error: |Stopping after).*", log.read_text())
    print(
        f"{method}, {fault}: no process is left after {seconds:.0f} s",
        *said,
        sep="\n  ",
        flush=True,
    )
    is_output_gone = method != "no_ssh" and "first" in fault
    is_output_gone |= method == "deepspeed" and "launcher" in fault
    return (bool(said) or is_output_gone) and logged_steps(run) < goal + STEPS_BEFORE_A_FAULT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default="runs/benchmark-two-hosts")
    parser.add_argument("--method", choices=METHODS, action="append")
    arguments = parser.parse_args()
    work = new_folder(arguments.work)
    (work / "hostfile").write_text("".join(f"{name} slots=1\n" for name in ADDRESSES))
    paths = [prepare_ssh(work), Path(sys.executable).parent, os.environ["PATH"]]
    os.environ |= {"PATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1"}
    (work / ".deepspeed_env").write_text("OMP_NUM_THREADS=1\n")
    one = f"run.dir={work / 'one'}"
    timed(*DS_TRAIN, "train", "bagel/tiny", "--nproc=2", *SETTINGS, PROMPT, one, quiet=True)
    os.environ["MASTER_ADDR"] = ADDRESSES["north"]

    is_good = True
    for method in arguments.method or METHODS:
        for fault in (*list(FAULTS)[: 2 if method == "deepspeed" else None], None):
            is_good &= attempt(work, method, fault)
        found, recipe = differences(work / method, work / "one"), work / method / "recipe.yaml"
        if method != "deepspeed" and "$HOME `id` {a,b} 100%h; *" not in recipe.read_text():
            found.append("the prompt")
        print(f"{method}: different from one host: {found or None}", flush=True)
        is_good &= not found
    sys.exit(not is_good)


if __name__ == "__main__":
    main()
