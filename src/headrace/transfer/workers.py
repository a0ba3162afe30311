"""Background threads that take jobs in order.

Not concurrent.futures: its conditions are written in Python, and Ctrl-C inside one can leave it locked for good.
"""

import copy
import queue
import threading
from collections.abc import Callable
from typing import Any


class Job:
    def __init__(self, work: Callable[[], Any]) -> None:
        self._work: Callable[[], Any] | None = work
        self._running = threading.Lock()
        self._running.acquire()
        self._error: BaseException | None = None
        self.result: Any = None
        self.cancelled = False
        self.done = False

    @classmethod
    def finished(cls, result: Any) -> "Job":
        job = cls(lambda: result)
        job.run()
        return job

    def run(self) -> None:
        try:
            if self._work and not self.cancelled:
                self.result = self._work()
        except BaseException as error:
            # Without its frames, which would keep a piece of the ring in use.
            error.__cause__ = error.__context__ = None
            self._error = error.with_traceback(None)
        self._work = None
        self.done = True
        self._running.release()

    @property
    def succeeded(self) -> bool:
        return self.done and not (self.cancelled or self._error)

    def drop(self) -> None:
        """For a job that no thread has taken, or will."""
        self.cancelled, self._work, self.done = True, None, True

    def join(self) -> None:
        while not self.done:
            if self._running.acquire(timeout=0.05):
                self._running.release()

    def wait(self) -> Any:
        self.join()
        if self._error:
            raise copy.copy(self._error)  # One that is raised gets the caller's frames, and with them the model.
        return self.result


class Workers:
    """The threads start with the first job, and again after `stop`."""

    def __init__(self, name: str, count: int) -> None:
        self._name, self._count = f"headrace-{name}", count
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def submit(self, work: Callable[[], Any]) -> Job:
        while len(self._threads) < self._count:
            thread = threading.Thread(target=_serve, args=(self._jobs,), name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
        job = Job(work)
        self._jobs.put(job)
        return job

    def stop(self) -> None:
        """Finish the jobs that are queued, and end the threads."""
        jobs, threads, self._jobs, self._threads = self._jobs, self._threads, queue.SimpleQueue(), []
        jobs.put(None)
        for thread in threads:
            thread.join()


def _serve(jobs: "queue.SimpleQueue[Job | None]") -> None:
    while job := jobs.get():
        job.run()
    jobs.put(None)


def on_worker_thread() -> bool:
    return threading.current_thread().name.startswith("headrace-")
