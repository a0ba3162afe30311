"""A server from start to end. The thread that loaded the model goes on to run it, and uvicorn gets another."""

import socket
import threading
from typing import Any

import uvicorn

from headrace.generation.memory import Memory
from headrace.server.addresses import is_loopback
from headrace.server.app import Routes
from headrace.server.guard import Guard
from headrace.server.scheduler import Scheduler, TextScheduler

GRACE_SECONDS = 3
"""For the clients to take the last of their answers."""


class Service:
    """`memory` is for a language model, and None for a pipeline."""

    def __init__(
        self, name: str, model: Any, processor: Any, memory: Memory | None, listener: socket.socket, api_key: str | None
    ) -> None:
        self.scheduler = Scheduler() if memory is None else TextScheduler(model, memory)
        self._listener, (host, port) = listener, listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        app = Guard(Routes(name, model, processor, self.scheduler).app, api_key, is_loopback(host))
        quiet: dict[str, Any] = {"log_config": None, "access_log": False, "server_header": False}
        config = uvicorn.Config(
            app, lifespan="off", ws="none", timeout_keep_alive=75, timeout_graceful_shutdown=GRACE_SECONDS, **quiet
        )
        self._web = uvicorn.Server(config)

    def run(self) -> None:
        """Until `scheduler.stop()`."""
        thread = threading.Thread(target=self._serve, name="headrace-web")
        thread.start()
        try:
            self.scheduler.run()
        finally:
            self._web.should_exit = True
            thread.join()

    def _serve(self) -> None:
        try:
            self._web.run([self._listener])
        finally:
            self.scheduler.stop()
