"""Hosts made of network namespaces, wired only to each other. They vanish with the test."""

import contextlib
import shutil
import subprocess

import pytest

from launch.jobs import wait_until


class Namespace:
    def __init__(self, stack):
        holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        stack.enter_context(holder)
        if not holder.stdout.readline():
            pytest.skip("making a network namespace needs root")
        self.pid = holder.pid
        self.enter = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]
        self.ip("link set lo up")

    def ip(self, *commands):
        script = "\n".join(commands).encode()
        subprocess.run([*self.enter, "ip", "-batch", "-"], input=script, check=True)

    def running(self):
        """The kernel takes a moment to notice a new link's carrier."""
        return subprocess.check_output([*self.enter, "ip", "link"]).count(b"state UP")


@contextlib.contextmanager
def hosts(count, **networks):
    """`networks` maps an interface's name to its address, in which {} is the host's number + 1."""
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        pytest.skip(f"{missing[0]} is not installed")
    with contextlib.ExitStack() as stack:
        switch, *made = [Namespace(stack) for _ in range(count + 1)]
        for name, pattern in networks.items():
            switch.ip(f"link add name {name} up type bridge")
            for number, host in enumerate(made, 1):
                port = f"{name}p{number}"
                switch.ip(
                    f"link add name {port} type veth peer name {name} netns {host.pid}",
                    f"link set dev {port} master {name} up",
                )
                nodad = "nodad" if ":" in pattern else ""
                host.ip(
                    f"address add {pattern.format(number)} dev {name} {nodad}",
                    f"link set dev {name} up",
                )
        for host in made:
            wait_until(lambda host=host: host.running() == len(networks))
        yield made
