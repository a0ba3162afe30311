"""Makes this machine a smaller one: a process of its own holds all the RAM but a given amount."""

import mmap
import select
import subprocess
import sys
import time
from contextlib import suppress

import psutil

PIECE_BYTES = 32 * 2**20
RESERVE_BYTES = 250 * 10**6  # With less than this left, the kernel would soon pick a process to end.
POLL_SECONDS = 0.02


class Holder:
    """Returns once only `free` bytes are available. The memory comes back at `close`, or when this process dies."""

    def __init__(self, free: int, reserve: int = RESERVE_BYTES) -> None:
        command = [sys.executable, "-m", __name__, str(free), str(reserve)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self.held = int(self._process.stdout.readline())

    def watch(self, pid: int) -> None:
        """This is now the process to end, should memory run out."""
        self._process.stdin.write(b"%d\n" % pid)

    def close(self) -> bool:
        """Whether memory ran out."""
        return bool(self._process.communicate()[0])


def _hold(free: int, reserve: int) -> None:
    pieces = []
    while psutil.virtual_memory().available > free + PIECE_BYTES // 2:
        pieces.append(mmap.mmap(-1, PIECE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE))
    print(len(pieces) * PIECE_BYTES, flush=True)
    watched = None
    while True:
        if select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
            if not (line := sys.stdin.readline()):
                return
            watched = psutil.Process(int(line))
        if psutil.virtual_memory().available < reserve:
            print("out of memory", flush=True)
            if watched is None:  # Some other program took it, so the machine needs this memory back.
                return
            with suppress(psutil.NoSuchProcess):
                watched.kill()
            watched = None
            time.sleep(1)  # For its memory to come back.


if __name__ == "__main__":
    _hold(*map(int, sys.argv[1:]))
