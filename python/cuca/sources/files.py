"""What all sources share: access to a set of files, the outline of a model, and progress."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from cuca._runtime import native_for
from cuca.config import Progress
from cuca.errors import ClosedError, ModelFileError

if TYPE_CHECKING:
    from cuca._native import Gguf


@dataclass(frozen=True)
class Watch:
    """The caller's hooks into slow work."""

    progress: Callable[[Progress], object] | None = None
    cancelled: Callable[[], bool] | None = None

    def check(self) -> None:
        if self.cancelled and self.cancelled():
            raise ClosedError("the load was cancelled")

    def report(self, stage: str, done: int, total: int) -> None:
        if self.progress:
            self.progress(Progress(stage, done, total))
        self.check()


class Files(Protocol):
    """A folder, or a repository of the Hub. Its `str` names it in messages."""

    @property
    def names(self) -> Collection[str]: ...

    def size(self, name: str) -> int: ...

    def read(self, name: str, start: int, count: int) -> bytes:
        """Exactly `count` bytes."""


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # sentence-transformers keeps each module in a folder such as `1_Pooling`.
            found = [*path.iterdir(), *path.glob("[0-9]_*/*")]
            self.names = sorted(it.relative_to(path).as_posix() for it in found if it.is_file())
        except OSError as error:
            raise ModelFileError(f"{path} cannot be read: {error.strerror}") from error

    def __str__(self) -> str:
        return str(self.path)

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def read(self, name: str, start: int, count: int) -> bytes:
        try:
            with open(self.path / name, "rb") as file:
                file.seek(start)
                data = file.read(count)
        except OSError as error:
            raise ModelFileError(f"{self.path / name} cannot be read: {error.strerror}") from error
        if len(data) < count:
            raise ModelFileError(f"{self.path / name} is incomplete: it shrank while being read")
        return data


@dataclass
class Outline:
    """A model without its weights, which is enough to trace and place it."""

    keys: dict[str, Any] = field(default_factory=dict)
    table: dict[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)

    @classmethod
    def of_gguf(cls, files: Files, shards: Sequence[str], projector: bool = False) -> Outline:
        """Reads only as much of each shard as its header takes."""
        outline = cls()
        for name in shards:
            size, start, found = files.size(name), b"", None
            while found is None:
                start += files.read(name, len(start), min(len(start) + 2**20, size - len(start)))
                found = native_for().read_header(f"{files}/{name}", start, size, projector)
            outline.keys = outline.keys or found[0]
            outline.table |= found[1]
        return outline

    @classmethod
    def of(cls, header: Gguf | Outline) -> Outline:
        """A trace of the file itself keeps it mapped until the next collection of cycles."""
        return cls(header.metadata(), header.tensors())

    def metadata(self) -> dict[str, Any]:
        return self.keys

    def tensors(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        return self.table

    def floats(self, name: str) -> bytes:
        raise ModelFileError(f"`{name}` is not at hand: only the model's header has been read")
