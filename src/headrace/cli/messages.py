"""The user's side of a chat: messages from a line editor, or the lines of a pipe."""

import re
import sys
from collections.abc import Iterator

from headrace.cli import files, terminal

NEW_LINE = "Esc then Enter" if sys.platform == "win32" else "Alt-Enter"  # There, Alt-Enter is for the full screen.
HELP = f"Enter sends, and {NEW_LINE} adds a line. Ctrl-C stops an answer. /clear starts anew, and /bye ends the chat."
CLEAR, BYE = "/clear", "/bye"


def read() -> Iterator[str]:
    # On Windows the editor needs standard output to be the console, whichever stream it is given.
    has_editor = sys.stdin.isatty() and (sys.platform != "win32" or sys.stdout.isatty())
    texts = _typed() if has_editor else files.piped_lines()
    return (message for text in texts if (message := text.strip()))


def _typed() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    # The history stays in memory, as what people ask is their own business.
    editor: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=create_output(sys.stderr))
    terminal.note(HELP)
    while True:
        terminal.note("")
        try:
            text = editor.prompt().encode(errors="replace").decode()
        except KeyboardInterrupt:  # It drops what has been typed.
            continue
        except EOFError:
            return
        word = text.strip().lower()
        if re.fullmatch(r"/[a-z?]+", word) and word not in (CLEAR, BYE):  # Such as /help or /exit.
            terminal.note(HELP)
        else:
            yield text
