"""Fuzz the header parser: `pip install atheris`, then `python tests/fuzz_header.py -max_total_time=60`."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["headrace"]):
    from headrace.errors import CheckpointError
    from headrace.formats.safetensors import read_header
    from headrace.tensors.file import File

SEED = (
    b'{"__metadata__":{"k":"\\u00e9"},"a":{"dtype":"F16","shape":[2,1],"data_offsets":[0,4]},'
    b'"b":{"dtype":"F4","shape":[2],"data_offsets":[4,5]},"c":{"dtype":"U8","shape":[0],"data_offsets":[5,5]}}'
)


def check(path: Path, content: bytes) -> None:
    """Either the entries cover the data exactly, or the error is a short line of text that names the file."""
    path.write_bytes(content)
    try:
        entries, _ = read_header(File(path))
    except CheckpointError as error:
        message = str(error)
        assert message.startswith(str(path)) and message.isprintable() and len(message) < 1000, ascii(message)
    else:
        data_start = 8 + int.from_bytes(content[:8], "little")
        assert data_start + sum(entry.range.nbytes for entry in entries.values()) == len(content)


def main() -> None:
    with tempfile.TemporaryDirectory() as corpus, tempfile.NamedTemporaryFile() as scratch:

        def one_input(data: bytes) -> None:
            check(Path(scratch.name), data)
            check(Path(scratch.name), len(data).to_bytes(8, "little") + data + bytes(5))

        Path(corpus, "seed").write_bytes(SEED)
        atheris.Setup([*sys.argv, corpus], one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
