"""Runs child processes as one job: they end together, and none outlives this process."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import re
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ssp_coll._errors import ResourceError, UsageError
from ssp_coll._launchers.output import LabelledStream, Output, TaggedStream

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_NOTICES = (signal.SIGUSR1, signal.SIGUSR2)
_TICK_SECONDS = 0.1
_DRAIN_SECONDS = 1.0
_BACKED_UP_SECONDS = 0.01

# Collects process groups until its input closes, which is when this process dies, then ends them.
_GUARDIAN = """
while read -r group; do groups="$groups -$group"; done
kill -s TERM -- $groups; kill -s CONT -- $groups; sleep 1; kill -s KILL -- $groups
"""


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _in_background() -> bool:
    """A child in a session of its own would then take the keys that are meant for the shell."""
    try:
        return os.tcgetpgrp(0) != os.getpgrp()
    except OSError:
        return False


@dataclass(eq=False)
class Child:
    process: subprocess.Popen[bytes]
    rank: int | None
    """None for mpiexec or srun."""
    status: int | None = None
    """As in subprocess: negative for a signal."""
    terminated: bool = False
    """Whether the supervisor ended it."""
    killed: bool = False

    def ending(self) -> str:
        if self.status and self.status < 0:
            return f"was killed by {_signal_name(-self.status)}"
        return f"exited with status {self.status}"

    def shell_status(self) -> int:
        status = self.status or 0
        return 128 - status if status < 0 else status

    def poll(self) -> bool:
        """Leaves a zombie, so that the id of its process group cannot pass to a stranger."""
        result = os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if result:
            self.status = result.si_status * (1 if result.si_code == os.CLD_EXITED else -1)
        return result is not None

    def signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)
            os.killpg(self.process.pid, signal.SIGCONT)  # A stopped process must act on it too.

    def terminate(self) -> None:
        """Spares the rest of its group, such as data loaders, which its handler may still need."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(self.process.pid, signal.SIGTERM)
            os.killpg(self.process.pid, signal.SIGCONT)

    def kill(self) -> None:
        self.signal_group(signal.SIGKILL)

    def notify(self, number: int) -> bool:
        """Sends the signal, unless that would kill a process that has no handler for it."""
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{self.process.pid}/status").read_bytes()
            masks = re.findall(rb"^Sig(?:Cgt|Blk):\s*(\w+)", status, re.MULTILINE)
            if any(int(mask, 16) >> (number - 1) & 1 for mask in masks):
                os.kill(self.process.pid, number)
                return True
        return False


class Supervisor:
    """After a failure the children get `patience` seconds to SIGTERM, and `grace` to SIGKILL."""

    def __init__(self, output: Output, patience: float, grace: float | None) -> None:
        self.ended: list[Child] = []
        self.stopped_by: int | None = None
        """The signal that ended the job from outside."""
        self._patience = patience
        self._grace = patience if grace is None else grace
        self._running: list[Child] = []
        self._signals: list[int] = []
        self._terminate_at = self._kill_at = math.inf
        self._output = output
        self._pipes = selectors.DefaultSelector()
        self._old_handlers: dict[int, Any] = {}

    def __enter__(self) -> Supervisor:
        self._guardian = subprocess.Popen(
            ["/bin/sh", "-c", _GUARDIAN],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        if threading.current_thread() is threading.main_thread():
            for number in (*_STOP_SIGNALS, *_NOTICES):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    self._old_handlers[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        children = self.ended + self._running
        for child in children:
            child.signal_group(signal.SIGTERM)
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self._pipes.get_map() and time.monotonic() < deadline:
            self._pass_output_on(_TICK_SECONDS, draining=True)
        for child in children:
            child.signal_group(signal.SIGKILL)
        for key in list(self._pipes.get_map().values()):
            self._close_pipe(key)
        self._pipes.close()
        with self._guardian:
            self._guardian.kill()
        for child in children:
            with contextlib.suppress(subprocess.TimeoutExpired):  # Stuck in the kernel.
                child.process.wait(0 if child.status is None else None)
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def start(
        self,
        command: Sequence[str],
        environ: Mapping[str, str],
        stdout: TaggedStream | LabelledStream,
        stderr: TaggedStream | LabelledStream,
        *,
        rank: int | None = None,
        descriptors: Sequence[int] = (),
        kind: type[Child] = Child,
    ) -> Child:
        try:
            process = subprocess.Popen(
                command,
                env=environ,
                stdin=subprocess.DEVNULL if rank or _in_background() else None,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=descriptors,
                start_new_session=True,
            )
        except OSError as error:
            message = f"Cannot start {command[0]}: {error.strerror}"
            if error.errno in (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE):
                fix = "Raise `ulimit -n` or `ulimit -u`, or start fewer ranks."
                raise ResourceError(message, fix=fix) from None
            raise UsageError(message, code="E107") from None
        child = kind(process, rank)
        self._running.append(child)
        assert self._guardian.stdin and process.stdout and process.stderr
        self._guardian.stdin.write(b"%d\n" % process.pid)
        self._pipes.register(process.stdout, selectors.EVENT_READ, stdout)
        self._pipes.register(process.stderr, selectors.EVENT_READ, stderr)
        return child

    def wait(
        self, on_exit: Callable[[Child], None], on_tick: Callable[[], None] = lambda: None
    ) -> None:
        """Either function may `start` a child, or call `end_soon`."""
        pause = _TICK_SECONDS
        while self._running and time.monotonic() < self._kill_at + self._patience:
            # An exit follows the end of a pipe closely.
            pause = 0.002 if self._pass_output_on(pause) else min(2 * pause, _TICK_SECONDS)
            just_ended = [child for child in self._running if child.poll()]
            for child in sorted(just_ended, key=lambda child: child.status or 0):
                self._running.remove(child)
                self.ended.append(child)
                if child.status:
                    child.signal_group(signal.SIGTERM)  # Its forks keep its sockets open.
                on_exit(child)
            on_tick()
            if not self.stopped_by and self._output.broken():
                self._on_signal(signal.SIGPIPE, None)
            self._act_on_signals()
            self._escalate()

    def end_soon(self) -> None:
        """The job has failed."""
        self._end_in(self._patience)

    def ending(self) -> bool:
        return bool(self.stopped_by) or self._kill_at < math.inf

    def report_stop(self) -> int:
        assert self.stopped_by
        if self.stopped_by != signal.SIGPIPE:
            self._output.say(f"the job was stopped by {_signal_name(self.stopped_by)}")
            self._output.interrupted = True
        return 128 + self.stopped_by

    def _on_signal(self, number: int, _frame: object) -> None:
        self._signals.append(number)
        if number not in _NOTICES:
            self.stopped_by = self.stopped_by or number

    def _act_on_signals(self) -> None:
        while self._signals:
            number = self._signals.pop(0)
            if number in _NOTICES:
                handled = [child.notify(number) for child in self._running]
                if not any(handled):
                    self._output.say(f"no rank got {_signal_name(number)}, for want of a handler")
            elif number != signal.SIGINT:
                self._end_in(0)
            elif self._kill_at < math.inf:  # Ctrl-C on a job that is already ending.
                self._kill_at = time.monotonic()
            else:
                for child in self._running:
                    child.signal_group(signal.SIGINT)
                self.end_soon()

    def _end_in(self, seconds: float) -> None:
        if (when := time.monotonic() + seconds) + self._grace < self._kill_at:
            self._terminate_at, self._kill_at = when, when + self._grace

    def _escalate(self) -> None:
        now = time.monotonic()
        for child in self._running:
            if now >= self._terminate_at and not child.terminated:
                child.terminated = True
                child.terminate()
            elif now >= self._kill_at and not child.killed:
                child.killed = True
                child.kill()

    def _pass_output_on(self, seconds: float, *, draining: bool = False) -> bool:
        """Returns whether a pipe has ended. A slow reader slows the children down."""
        ended = False
        ready = [key for key, _ in self._pipes.select(seconds)]
        wanted = [key for key in ready if draining or not key.data.backed_up()]
        if ready and not wanted:
            time.sleep(_BACKED_UP_SECONDS)
        for key in wanted:
            if data := os.read(key.fd, 1 << 16):
                key.data.feed(data)
            else:
                self._close_pipe(key)
                ended = True
        for key in self._pipes.get_map().values():
            key.data.show_overdue()
        return ended

    def _close_pipe(self, key: Any) -> None:
        key.data.finish()
        self._pipes.unregister(key.fileobj)
        key.fileobj.close()
