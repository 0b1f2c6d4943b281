"""Files of the Hugging Face Hub, through `huggingface_hub`: its cache, login and offline mode."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from tqdm import tqdm  # type: ignore[import-untyped]

from cuca.errors import ClosedError, CucaError, DownloadError, ModelFileError
from cuca.sources import gguf_names, names
from cuca.sources.checkpoint import is_checkpoint, needed_files, processor_files, recipe
from cuca.sources.files import Watch
from cuca.sources.names import HubName
from cuca.sources.presets import PRESETS

log = logging.getLogger(__name__)
T = TypeVar("T")
_TIMEOUT_S = 10


class _Unavailable(DownloadError):
    """The Hub would not say what it has, so that what is in the cache may stand in."""


def find(name: HubName, token: str | None, watch: Watch) -> Selection | Path:
    """The files that `name` means. A path is their cached copy, where the Hub does not answer."""
    repository = Repository(name, token, watch)
    try:
        if name.file:
            files = gguf_names.shards(name.file)
        elif not name.quant and _offers_checkpoint(repository):
            files = processor_files(repository.names) + needed_files(repository.names)
            return Selection(repository, files, is_checkpoint=True)
        else:
            files = gguf_names.shards(names.choose(name, repository.names))
        for file in files:
            repository.size(file)
        return Selection(repository, files)
    except _Unavailable as error:
        if (path := cached(name)) is None:
            raise DownloadError(*error.args) from error.__cause__
        log.info("using the downloaded copy of %s, without a check for a newer one", name)
        return path


def _offers_checkpoint(repository: Repository) -> bool:
    """One that cannot be converted is refused before its download, or gives way to a GGUF file."""
    if not is_checkpoint(repository.names):
        return False
    try:
        recipe(repository)
    except ModelFileError:
        if not gguf_names.gguf_sets(repository.names):
            raise
        return False
    return True


@dataclass(frozen=True)
class Selection:
    repository: Repository
    names: Sequence[str]
    is_checkpoint: bool = False

    def download(self) -> Path:
        """The checkpoint's folder, or the first GGUF file."""
        folder = self.repository.download(self.names)
        return folder if self.is_checkpoint else folder / self.names[0]


class Repository:
    def __init__(self, name: HubName, token: str | None, watch: Watch) -> None:
        self.name, self.token, self.watch = name, token, watch
        self._sizes: dict[str, int] = {}
        self._commit: str | None = None

    def __str__(self) -> str:
        return self.name.repository

    @cached_property
    def names(self) -> list[str]:
        ask = partial(hf.HfApi(token=self.token).model_info, str(self), revision=self.name.revision)
        info = self._call(partial(ask, files_metadata=True, timeout=_TIMEOUT_S))
        files = [file for file in info.siblings or [] if names.is_relative(file.rfilename)]
        self._sizes |= {file.rfilename: file.size for file in files if file.size is not None}
        self._commit = info.sha
        return [file.rfilename for file in files]

    def cached_names(self) -> list[str]:
        folder = cached_repositories().get(str(self))
        commits = snapshots(folder, self._commit or self.name.revision) if folder else iter(())
        return next((files for _, files in commits), [])

    def watched(self, watch: Watch) -> Repository:
        """The same, for a later caller."""
        return Repository(self.name, self.token, watch)

    def size(self, name: str) -> int:
        if name not in self._sizes:
            ask = partial(hf.get_hf_file_metadata, self._url(name), self.token, _TIMEOUT_S)
            found = self._call(ask, name)
            if found.size is None:
                raise _Unavailable(f"the Hub gives no size for {self}/{name}")
            self._sizes[name], self._commit = found.size, found.commit_hash
        return self._sizes[name]

    def read(self, name: str, start: int, count: int) -> bytes:
        if path := self._on_disk(name):
            with open(path, "rb") as file:
                file.seek(start)
                data = file.read(count)
        else:
            data = self._call(partial(self._request, name, start, count), name) if count else b""
        if len(data) < count:
            raise DownloadError(f"{self}/{name} is shorter than the Hub says")
        return data

    def download(self, files: Sequence[str]) -> Path:
        """Gives the folder that holds them. Progress counts the bytes that were not there yet."""
        missing = {name: self.size(name) for name in files if not self._on_disk(name)}
        transfer = _Transfer(self.watch, sum(missing.values()))
        folders = set()
        for name in files:
            fetch = partial(
                hf.hf_hub_download,
                str(self),
                name,
                revision=self.name.revision,  # not the commit: the cache notes which that is
                token=self.token,
                force_download=self._in_cache(name) is not None,  # and so of the wrong size
                tqdm_class=transfer.bar_class(),
            )
            path = self._on_disk(name) or self._call(fetch, name, transfer)
            folders.add(Path(path).parents[name.count("/")])
            transfer.finish(missing.get(name, 0))
        if len(folders) > 1:
            raise DownloadError(f"{self} changed during the download; try again")
        folder = folders.pop()
        _clear_killed_transfers(folder.parent.parent / "blobs")
        return folder

    def _in_cache(self, name: str) -> str | None:
        path = self._commit and hf.try_to_load_from_cache(str(self), name, revision=self._commit)
        return path if isinstance(path, str) else None

    def _on_disk(self, name: str) -> str | None:
        path = self._in_cache(name)
        return path if path and os.path.getsize(path) == self.size(name) else None

    def _url(self, name: str) -> str:
        return hf.hf_hub_url(str(self), name, revision=self.name.revision)

    def _request(self, name: str, start: int, count: int) -> bytes:
        headers = build_hf_headers(token=self.token)
        headers |= {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        with hf.get_session().stream(
            "GET", self._url(name), headers=headers, follow_redirects=True, timeout=_TIMEOUT_S
        ) as response:
            hf.hf_raise_for_status(response)
            # A server may ignore the range, and send the file from its start.
            skip, data = 0 if response.status_code == 206 else start, bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= skip + count:
                    break
        return bytes(data[skip : skip + count])

    def _call(self, work: Callable[[], T], file: str = "", transfer: _Transfer | None = None) -> T:
        """Runs `work` on another thread, so that a stalled connection cannot delay a cancel."""
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

        self.watch.check()
        threading.Thread(target=run, name="cuca-download", daemon=True).start()
        try:
            while not wait([result], 0.05).done:
                self.watch.check()
                if transfer:
                    transfer.report()
        finally:
            if transfer and not result.done():
                transfer.abandoned = True
                wait([result], 0.5)  # time to delete its partial file
        with self._explaining(file, begun=bool(transfer and transfer.bars)):
            return result.result()

    @contextmanager
    def _explaining(self, file: str, begun: bool) -> Iterator[None]:
        """`begun`: the Hub has answered, and the file's transfer has started."""
        login = "log in with `hf auth login`, or set HF_TOKEN or hf_token"
        try:
            yield
        except errors.GatedRepoError as error:
            raise _Unavailable(
                f"{self} is gated: accept its terms on its page of the Hub, then {login}"
            ) from error
        except errors.RepositoryNotFoundError as error:
            known = {*(repository for repository, _ in PRESETS.values()), *cached_repositories()}
            raise _Unavailable(
                f"`{self}` is neither a path nor a repository of the Hub "
                f"(if it is private, {login})" + names.suggest(str(self), known - {str(self)})
            ) from error
        except errors.RevisionNotFoundError as error:
            raise DownloadError(f"{self} has no revision `{self.name.revision}`") from error
        except errors.RemoteEntryNotFoundError as error:
            hint = ""
            with suppress(DownloadError):
                hint = names.suggest(file, self.names)
            raise DownloadError(f"{self} has no file `{file}`{hint}") from error
        except errors.OfflineModeIsEnabled as error:
            raise _Unavailable(
                f"`{self.name}` has not been downloaded, and HF_HUB_OFFLINE forbids fetching it"
            ) from error
        except errors.HfHubHTTPError as error:
            status, said = error.response.status_code, error.server_message
            advice = f"; {login}" if status in (401, 403) else ""
            raise _Unavailable(
                f"the Hub answered {status}{f' ({said})' if said else ''} for {self}{advice}"
            ) from error
        except CucaError:
            raise
        except Exception as error:  # the classes of its HTTP library differ between its versions
            if (
                isinstance(error, OSError)
                and error.errno
                and not isinstance(error, ConnectionError)
            ):
                raise DownloadError(
                    f"{self}/{file} cannot be stored in {constants.HF_HUB_CACHE}: "
                    f"{error.strerror}; HF_HOME moves that folder"
                ) from error
            cause = str(error) or repr(error)
            if "Bearer" in cause:  # an error about its header would show the token
                cause = "a bad token"
            if begun:  # Xet reports a full disk too as a plain error
                raise DownloadError(f"the download of {self}/{file} failed: {cause}") from error
            raise _Unavailable(
                f"`{self.name}` has not been downloaded, and the Hub cannot be reached: {cause}"
            ) from error


class _Transfer:
    """Counts the bytes of one download for its caller, and ends it once the caller has gone."""

    def __init__(self, watch: Watch, total: int) -> None:
        self.watch, self.total, self.finished = watch, total, 0
        self.bars: list[Any] = []
        self.abandoned = False
        self.reported = -1

    def bar_class(self) -> Any:
        """For one file. `huggingface_hub` tells of progress only through a progress bar."""
        transfer = self

        class Bar(tqdm):  # type: ignore[misc]
            monitor_interval = 0

            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"disable": True})
                transfer.bars.append(self)

            def update(self, n: float = 1) -> None:
                if transfer.abandoned:
                    raise ClosedError("the load was cancelled")
                self.n += n

        return Bar

    def report(self) -> None:
        # A Xet download has two bars, for bytes received and bytes written.
        current = int(max((bar.n for bar in self.bars), default=0))
        done = min(self.finished + current, self.total)
        if self.total and done > self.reported:
            self.reported = done
            self.watch.report("download", done, self.total)

    def finish(self, size: int) -> None:
        self.finished += size
        self.bars = []
        self.report()


def _clear_killed_transfers(blobs: Path) -> None:
    """`HASH.X.incomplete` is of no more use once `HASH` is whole, and nothing else deletes it."""
    for path in blobs.glob("*.incomplete"):
        if path.with_name(path.name.partition(".")[0]).exists():
            with suppress(OSError):
                path.unlink()


def cached_repositories() -> dict[str, Path]:
    folders = Path(constants.HF_HUB_CACHE).glob("models--*--*")
    return {"/".join(folder.name.split("--", 2)[1:]): folder for folder in sorted(folders)}


def snapshots(folder: Path, revision: str | None = None) -> Iterator[tuple[Path, list[str]]]:
    """Each cached commit with its files: that of `revision`, or else all, the main one first."""
    commit = revision or "main"
    with suppress(OSError, ValueError):
        commit = (folder / "refs" / commit).read_text().strip()
    found = filter(os.path.isdir, folder.glob("snapshots/*"))
    for snapshot in sorted(found, key=lambda p: (p.name != commit, -p.stat().st_mtime)):
        if revision in (None, "main") or snapshot.name == commit:
            files = (path for path in snapshot.rglob("*") if os.path.isfile(path))
            yield snapshot, sorted(path.relative_to(snapshot).as_posix() for path in files)


def cached(name: HubName) -> Path | None:
    folder = cached_repositories().get(name.repository)
    if folder is None:
        return None
    # An earlier commit of the main branch may serve for it, but never another branch or a tag.
    heads = {ref: ref.read_bytes().strip() for ref in folder.glob("refs/**/*") if ref.is_file()}
    foreign = set(heads.values()) - {heads.get(folder / "refs/main")}
    for snapshot, files in snapshots(folder, name.revision):
        if name.revision in (None, "main") and os.fsencode(snapshot.name) in foreign:
            continue
        if not name.file and not name.quant and is_checkpoint(files, whole=True):
            return snapshot
        with suppress(DownloadError):
            shards = gguf_names.shards(name.file or names.choose(name, files))
            if set(shards) <= set(files):
                return snapshot / shards[0]
    return None
