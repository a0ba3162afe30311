"""`headrace serve`: its arguments, and what is checked before the model is loaded."""

import signal
import socket
from typing import Annotated, Any

from typer import Option

from headrace.cli import shared, terminal
from headrace.cli.loading import Additions, Loading, is_pipeline
from headrace.errors import OptionError
from headrace.planning.sizes import parse_size


@shared.with_groups
def serve(
    loading: Loading,
    additions: Additions,
    host: Annotated[str, Option(help="The address to listen on. Any but loopback needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="HEADRACE_API_KEY", help="What clients must send as a bearer token.")
    ] = None,
    cache: Annotated[
        str | None, Option(metavar="SIZE", help="Most memory for the KV cache. A quarter of what is free unless given.")
    ] = None,
) -> None:
    """Answer OpenAI's API with a language model or a diffusion pipeline, within a memory budget."""
    with terminal.plain_errors():
        loading.check()
        additions.loras()
        parse_size("cache", cache or "auto", words=("auto",))
        if api_key is not None and not (api_key := api_key.strip()):
            raise OptionError("--api-key is empty. Give a long random one.")
        with _listen(host, port, has_key=api_key is not None) as listener:
            terminal.starting(f"Loading {loading.model}")
            from headrace.server.service import Service

            model = loading.load(**additions.arguments())
            additions.add_loras(model)
            service = Service(loading.model, model, *_equip(model, loading, cache), listener, api_key)
            stop = service.scheduler.stop
            with terminal.on_signal(signal.SIGINT, stop), terminal.on_signal(signal.SIGTERM, stop):
                terminal.note(f"Serving {loading.model} at {service.url}\n{service.scheduler.describe()}")
                service.run()


def _listen(host: str, port: int, has_key: bool) -> socket.socket:
    from headrace.server.addresses import is_loopback

    host = host.strip().strip("[]")
    if not (has_key or is_loopback(host)):
        raise OptionError(f"--host {host} would let other machines in. Add --api-key, or leave --host out.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OptionError(f"{error.strerror}. Choose another --host or --port.") from error


def _equip(model: Any, loading: Loading, cache: str | None) -> tuple[Any, Any]:
    """A language model's tokenizer, and the plan for its memory."""
    if is_pipeline(model):
        from headrace.generation.images import makes_video

        shared.refuse({"cache": cache}, "language models")
        if makes_video(model):
            raise OptionError(f"{loading.model} makes videos, and only images are served. Use headrace run.")
        model.set_progress_bar_config(disable=True)
        return None, None
    from headrace.generation.memory import Memory
    from headrace.generation.text import check_writes_text

    check_writes_text(model)
    return loading.load_tokenizer(), Memory(model, loading.headroom, cache or "auto")
