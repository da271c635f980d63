"""Two nodes on one machine: namespaces joined by one link, each with its own name and /dev/shm, and no other route.

Each resolves its own name to loopback, as Debian does. The namespaces end with this process.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

NAMES, ADDRESSES = ("node08", "node09"), ("10.0.0.1", "10.0.0.2")
LIMIT = 240
_APART = ["--net", "--mount", "--uts"]
# Torch's store looks its peers up in this form, and warns where that fails for lack of a name server.
_MAPPED = "".join(f"::ffff:{address} peer\n" for address in ("127.0.0.1", "127.0.1.1", *ADDRESSES))


class Command:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def said(self):
        return self._log.read_text()

    def wait_for(self, condition):
        deadline = time.monotonic() + LIMIT
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.said
            time.sleep(0.02)

    def end(self):
        return self.process.wait(LIMIT), self.said


class TwoNodes:
    def __init__(self, stack):
        self._stack, self._holders = stack, []
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._hold(["unshare", "--map-root-user", *_APART])
        self._hold([*self._entering(0, []), "unshare", *_APART])
        self.shell(0, f"ip link add wire type veth peer name wire netns {self._holders[1].pid}")
        for node, name in enumerate(NAMES):
            known = self._folder / name
            known.write_text(
                f"127.0.0.1 localhost\n127.0.1.1 {name}\n{ADDRESSES[1 - node]} {NAMES[1 - node]}\n{_MAPPED}"
            )
            self.shell(node, f"hostname {name}; mount --bind {known} /etc/hosts; mount -t tmpfs tmpfs /dev/shm")
            self.shell(node, f"ip link set lo up; ip address add {ADDRESSES[node]}/24 dev wire; ip link set wire up")

    def shell(self, node, script):
        subprocess.run([*self._entering(node), "sh", "-ec", script], check=True, capture_output=True, timeout=30)

    def python(self, node, *arguments, **variables):
        env = {name: value for name, value in os.environ.items() if not name.endswith("_SOCKET_IFNAME")} | variables
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as log:
            command = [*self._entering(node), sys.executable, *map(str, arguments)]
            process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return Command(process, Path(log.name))

    def phalanx(self, node, command, *arguments, **variables):
        flags = ["--nnodes", 2, "--node-rank", node, "--master-addr", NAMES[0]]
        return self.python(node, "-m", "phalanx", command, *flags, *arguments, **variables)

    def _hold(self, prefix):
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        holder = self._stack.enter_context(subprocess.Popen([*prefix, "sh", "-c", "echo made; read line"], **pipes))
        if not holder.stdout.readline():
            raise OSError("unshare failed")
        self._holders.append(holder)

    def _entering(self, node, spaces=_APART):
        target = f"--target={self._holders[node].pid}"
        return ["nsenter", target, "--user", "--preserve-credentials", *spaces, f"--wd={os.getcwd()}"]


@contextmanager
def two_nodes():
    with ExitStack() as stack:
        try:
            nodes = TwoNodes(stack)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces cannot be made here: {error}")
        yield nodes
