"""Options in groups, so that several commands can take the same ones, and the forms that their values share."""

import ast
import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Annotated, Any

from typer import Option

from headrace.errors import OptionError

Device = Annotated[str | None, Option(help="Where the model computes: cuda, cuda:1, cpu or auto.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each dataclass among a command's parameters, and gives the command the dataclass."""
    declared = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in declared.items()
        if dataclasses.is_dataclass(parameter.annotation)
    }
    flat = [
        field.replace(kind=field.KEYWORD_ONLY)
        for name, parameter in declared.items()
        for field in (inspect.signature(groups[name]).parameters.values() if name in groups else [parameter])
    ]

    @functools.wraps(command)
    def regroup(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        command(**values)

    regroup.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    regroup.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return regroup


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value != []}


def refuse(flags: dict[str, Any], purpose: str) -> None:
    """Refuses the first of these that the user gave."""
    for name in given(**flags):
        raise OptionError(f"--{name.replace('_', '-')} is for {purpose}.")


def parse_pairs(flag: str, texts: Iterable[str] | None, default_name: str | None = None) -> dict[str, str]:
    """The values of a repeated `--flag NAME=VALUE`, by name."""
    pairs: dict[str, str] = {}
    for text in texts or ():
        name, equals, value = (part.strip() for part in text.partition("="))
        if not equals and default_name:
            name, value = default_name, name
        elif not (equals and name):
            raise OptionError(f"{flag} {text}: write it as NAME=VALUE.")
        if name in pairs:
            raise OptionError(f"{flag} gives {name} twice. Leave one out.")
        pairs[name] = value
    return pairs


def parse_value(text: str) -> Any:
    """A value as JSON or Python writes it. Anything else is text."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            return parse(text)
    return text


def as_text(argument: str) -> str:
    """An argument can be any bytes, and a tokenizer takes only Unicode."""
    return argument.encode(errors="surrogateescape").decode(errors="replace")
