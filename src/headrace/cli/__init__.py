"""The command line: arguments in, printing out. Nothing here imports torch before a command needs it."""

import atexit
import gc
import os
import sys
import threading

import typer

from headrace.cli.doctor import doctor
from headrace.cli.execute import SETTINGS, Handover, execute, run_as_main
from headrace.cli.plan import plan
from headrace.cli.run import run
from headrace.cli.serve import serve

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command()(run)
app.command()(serve)
app.command()(plan)
app.command()(doctor)
app.command("exec", context_settings=SETTINGS)(execute)


@app.callback()  # With a callback, typer keeps a lone command as a subcommand.
def headrace() -> None:
    """Run PyTorch models that are bigger than your memory."""


def main() -> None:
    succeeded = threading.Event()
    atexit.register(_skip_teardown, succeeded)  # Before the libraries register theirs, so that it runs after them.
    # torch and transformers make objects that last, and full collections of them would take a tenth of the start.
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 200)
    try:
        app(prog_name="headrace", windows_expand_args=False)  # Or typer would expand * and $ in a prompt.
        return
    except SystemExit as end:
        if not end.code:
            succeeded.set()
        raise
    except Handover as handover:
        script = handover.script
    gc.set_threshold(young, middle, old)
    run_as_main(script)  # Not in the handler, or the script's errors would be chained to it.


def _skip_teardown(succeeded: threading.Event) -> None:
    """Threads and exit handlers have finished. Only freeing the modules is left, which takes most of a second."""
    if succeeded.is_set():
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(0)
