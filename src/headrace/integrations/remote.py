"""Reads parts of a file on the hub, so that a header is known before the download."""

from pathlib import Path
from typing import Any

from headrace.backends import disk
from headrace.errors import CheckpointError
from headrace.tensors.file import File


class RemoteFile(File):
    """Only good for `read`. It remembers what it was asked for."""

    def __init__(self, repository: str, name: str, commit: str, token: Any) -> None:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        self.name = f"{repository}/{name}"
        self._url, self._token = hf_hub_url(repository, name, revision=commit), token
        self.size = get_hf_file_metadata(self._url, token=token).size or 0
        self._fetched: dict[int, bytes] = {}

    def check_unchanged(self) -> None:
        """A commit's files do not change."""

    def read(self, offset: int, nbytes: int) -> bytearray:
        from huggingface_hub import constants
        from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

        headers = build_hf_headers(token=self._token) | {"range": f"bytes={offset}-{offset + nbytes - 1}"}
        with get_session().stream(
            "GET", self._url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        ) as answer:
            hf_raise_for_status(answer)
            if answer.status_code != 206 or len(data := answer.read()) != nbytes:
                raise OSError("the server does not send parts of files.")
        self._fetched[offset] = data
        return bytearray(data)

    def write_stand_in(self, path: Path) -> None:
        """A sparse file of the same size, with the bytes that have been read."""
        path.parent.mkdir(parents=True, exist_ok=True)
        disk.write_sparse(path, b"", self.size)
        with open(path, "r+b") as file:
            for offset, data in self._fetched.items():
                file.seek(offset)
                file.write(data)


class UnreachableError(CheckpointError):
    """The hub did not answer, which says nothing against the file."""

    def __init__(self, name: str, error: Exception) -> None:
        super().__init__(f"{name}: its headers could not be had from the hub: {first_line(error)}")


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
