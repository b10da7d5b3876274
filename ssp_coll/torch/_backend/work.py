"""Calls that run in order, on the caller's thread or behind its back, and their handles."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ssp_coll._errors import CollectiveTimeout


class TorchWork(dist.Work):  # type: ignore[misc]
    def __init__(self, outputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._outputs = list(outputs)
        self._outcome: futures.Future[None] = futures.Future()
        self.source = -1
        """For a receive, the rank that sent."""

    def settle(self, action: Callable[[], object]) -> None:
        """Ends the work as `action` ends."""
        try:
            with torch.inference_mode():  # Only this mode may write to the tensors made in it.
                action()
        except BaseException as error:
            self.fail(error)
        else:
            self._outcome.set_result(None)

    def fail(self, error: BaseException) -> None:
        self._outcome.set_exception(error)

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None
        if not self._outcome.done() and not futures.wait([self._outcome], seconds).done:
            raise CollectiveTimeout(
                f"The call has not finished within the {seconds:g} s given to wait()",
                fix="It goes on, so wait again, or find the rank that has not made it.",
            )
        self._outcome.result()
        return True

    def is_completed(self) -> bool:
        return self._outcome.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._outcome.exception() if self._outcome.done() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def _source_rank(self) -> int:
        return self.source

    def get_future(self) -> Any:
        # Only an error that a callback raises is one to C++, and so to DDP.
        ended = torch.futures.Future()
        future = ended.then(lambda _: self.result())
        self._outcome.add_done_callback(lambda _: ended.set_result(None))
        return future


class JobQueue:
    """Runs jobs one after another. It has a thread only while it has jobs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[Callable[[], None]] = deque()
        self._runner: threading.Thread | None = None

    def submit(self, job: Callable[[], None], *, blocking: bool = False) -> None:
        """A `blocking` caller is about to wait for the job, and so may as well run it."""
        caller = threading.current_thread()
        with self._lock:
            # A future's callback, which may wait. Had the caller run it, it would be next too.
            nested = self._runner is caller
            if not nested:
                if self._runner or not blocking:
                    self._waiting.append(job)
                    if not self._runner:
                        self._hand_over()
                    return
                self._runner = caller
        try:
            job()
        finally:
            if not nested:
                with self._lock:
                    self._hand_over()

    def drain(self) -> None:
        work = TorchWork([])
        self.submit(lambda: work.settle(lambda: None), blocking=True)
        work.wait()

    def _hand_over(self) -> None:
        self._runner = None
        if self._waiting:
            runner = threading.Thread(target=self._run, name="ssp-coll backend", daemon=False)
            runner.start()
            self._runner = runner

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._runner = None
                    return
                job = self._waiting.popleft()
            job()
