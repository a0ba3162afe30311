"""`headrace doctor`: one output that says what this machine can do, and that makes a bug report."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from headrace.cli import shared, terminal
from headrace.errors import OptionError


def doctor(
    path: Annotated[Path, typer.Argument(metavar="[PATH]", help="A model, or a folder on the disk to time.")] = Path(),
    device: shared.Device = None,
    as_json: shared.Json = False,
) -> None:
    """Check memory, disk, bus and libraries, and test the engine on this machine."""
    with terminal.plain_errors():
        if not (path := path.expanduser().absolute()).exists():
            raise OptionError(f"{path}: there is no such file or folder.")
        terminal.starting("Checking this machine")
        from headrace.backends import resolve_device
        from headrace.insight.doctor import examine

        findings = []
        for finding in examine(path, resolve_device(device or "auto")):
            findings.append(finding)
            if not as_json:
                terminal.out(f"{finding.topic:<16}{finding.found}\n")
                terminal.out(f"{'':<16}Fix: {finding.fix}\n" if finding.fix else "")
        ok = not any(finding.failed for finding in findings)
        if as_json:
            print(json.dumps({"ok": ok, "findings": [dataclasses.asdict(finding) for finding in findings]}, indent=2))
    if not ok:
        raise typer.Exit(1)
