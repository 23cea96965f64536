"""Two hosts on one machine, each with its own network, name, processes and ssh server."""

import shlex
import shutil
import subprocess
import time
from pathlib import Path

import psutil

ADDRESSES = {"north": "10.77.0.1", "south": "10.77.0.2"}


class Host:
    def __init__(self, name: str, work: Path) -> None:
        self.name = name
        kinds = ["--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        # The shell is the host's first process, which collects those that have lost their parent.
        self._holder = psutil.Popen(["unshare", *kinds, "sh", "-c", "sleep infinity & wait"])
        while not self._holder.children():
            time.sleep(0.01)
        self.pid = self._holder.children()[0].pid
        self._enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--pid", "--mount"]
        self._enter += ["env", f"--chdir={work}"]
        self.run("hostname", name)
        self.run("ip", "link", "set", "lo", "up")
        self.run("mount", "-t", "tmpfs", "none", "/run")
        self.run("mkdir", "/run/sshd")
        self.run(shutil.which("sshd") or "/usr/sbin/sshd", "-f", work / "sshd_config")

    def run(self, *command: object) -> None:
        subprocess.run([*self._enter, *map(str, command)], check=True)

    def start(self, *command: object, log: Path) -> psutil.Popen:
        with log.open("a") as file:
            arguments = [*self._enter, *map(str, command)]
            return psutil.Popen(arguments, stdin=subprocess.DEVNULL, stdout=file, stderr=file)

    def training_processes(self) -> list[psutil.Process]:
        own = Path(f"/proc/{self.pid}/ns/pid").readlink()
        found = []
        for process in psutil.process_iter(["cmdline"]):
            if "ds_train.train" in (process.info["cmdline"] or ()):
                try:
                    found += [process] * (Path(f"/proc/{process.pid}/ns/pid").readlink() == own)
                except OSError:
                    continue
        return found

    def switch_off(self) -> None:
        if self._holder.poll() is None:
            self._holder.kill()
            self._holder.wait()


def prepare_ssh(work: Path) -> Path:
    """Returns a folder for PATH, whose `ssh` knows the hosts and their key."""
    key = work / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    server = [f'HostKey "{key}"', f'AuthorizedKeysFile "{key}.pub"', "StrictModes no", "UseDNS no"]
    (work / "sshd_config").write_text("\n".join([*server, "PasswordAuthentication no\n"]))
    client = [f'IdentityFile "{key}"', f'UserKnownHostsFile "{work}/known_hosts"']
    client += ["StrictHostKeyChecking accept-new", "LogLevel ERROR"]
    client += [f"Host {name}\nHostName {address}" for name, address in ADDRESSES.items()]
    (work / "ssh_config").write_text("\n".join(client) + "\n")
    (wrapper := work / "bin/ssh").parent.mkdir()
    ssh = shlex.join([shutil.which("ssh"), "-F", str(work / "ssh_config")])
    wrapper.write_text(f'#!/bin/sh\nexec {ssh} "$@"\n')
    wrapper.chmod(0o755)
    return wrapper.parent


def linked_hosts(work: Path) -> list[Host]:
    north, south = hosts = [Host(name, work) for name in ADDRESSES]
    ends = [["name", "wire", "netns", str(host.pid)] for host in (north, south)]
    subprocess.run(["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True)
    for host in hosts:
        # The wire vanishes with the other host, and the address must not.
        host.run("ip", "link", "add", "card", "up", "type", "bridge")
        host.run("ip", "address", "add", f"{ADDRESSES[host.name]}/24", "dev", "card")
        host.run("ip", "link", "set", "wire", "master", "card", "up")
    return hosts
