"""From what a user names to the files of a GGUF model, on this machine or on the hub."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import huggingface_hub as hub
from huggingface_hub.utils import httpx

from cpu_backend.errors import Refusal

if TYPE_CHECKING:
    from cpu_backend.plugin.loader.gguf.reader import Model

Token = bool | str | None

_MAGIC = b"GGUF"
_USUAL = "Q4_K_M"
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_HOST = re.compile(r"^(https://)?(hf\.co|huggingface\.co)/")
_ON_HUB = re.compile(
    r"(?P<repository>\w[\w.-]*/[\w.-]+)"
    r"(:(?P<tag>[\w.-]+)|/(?P<file>.+\.gguf)(@(?P<commit>[0-9a-f]{40}))?|(?<=[-_.]gguf)/?)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Location:
    file: str
    """An absolute path, or one inside the repository."""
    repository: str | None = None
    commit: str | None = None
    token: Token = None

    def __str__(self) -> str:
        """find() reads this back."""
        return f"{self.repository}/{self.file}@{self.commit}" if self.repository else self.file

    @property
    def parts(self) -> list[str]:
        if not (split := _PART.search(self.file)):
            return [self.file]
        numbers = range(1, max(int(split[1]), 1) + 1)
        return [_PART.sub(f"-{number:05}-of-{split[1]}", self.file) for number in numbers]

    def paths(self) -> list[str]:
        """Downloads the files if need be."""
        if self.repository is None:
            return self.parts
        download = partial(hub.hf_hub_download, revision=self.commit, token=self.token)
        with _asking_the_hub(self.repository):
            return [download(self.repository, part) for part in self.parts]

    @contextmanager
    def opened(self) -> Iterator["Model"]:
        """Of a file on the hub, this downloads only what is read."""
        from cpu_backend.plugin.loader.gguf.reader import Fetch, Model

        def stand_in(part: str, folder: str) -> tuple[Path, Fetch | None]:
            if self.repository is None:
                return Path(part), None
            cached = hub.try_to_load_from_cache(self.repository, part, revision=self.commit)
            if isinstance(cached, str):
                return Path(cached), None
            files = hub.HfFileSystem(token=self.token)
            remote, path = f"{self.repository}@{self.commit}/{part}", Path(folder, Path(part).name)
            path.touch()
            os.truncate(path, files.size(remote))

            def fetch(start: int, stop: int) -> None:
                with path.open("r+b") as file:
                    file.seek(start)
                    file.write(files.cat_file(remote, start, stop, cache_type="none"))

            return path, fetch

        with tempfile.TemporaryDirectory() as folder:
            with _asking_the_hub(str(self)):
                parts = [stand_in(part, folder) for part in self.parts]
            yield Model(Path(self.file).name, parts)


def may_name(model: str) -> bool:
    """Whether find() could give a location. This asks no server."""
    if _local_folder(model) or os.path.isfile(os.path.expanduser(model)):
        return True
    is_named_so = model.lower().endswith(".gguf") or _ON_HUB.fullmatch(_HOST.sub("", model))
    return bool(is_named_so) and not os.path.isdir(model)


def find(model: str, revision: str | None = None, token: Token = None) -> Location | None:
    """None if this is no GGUF model."""
    if not may_name(model):
        return None
    path = os.path.abspath(os.path.expanduser(model))  # A link's own name leads to the other parts.
    if folder := _local_folder(model):
        tag = None if os.path.isdir(model) else model.rpartition(":")[2]
        path = os.path.abspath(folder / _choose(str(folder), _files_in(folder), tag))
    if os.path.isfile(path):
        return _local(path)
    named = _ON_HUB.fullmatch(_HOST.sub("", model))
    if not named or (named["file"] and os.path.isdir(os.path.dirname(path))):
        raise Refusal(
            f"There is no file {path}. Check the path, or give REPO/FILE.gguf for the hub."
        )
    return _on_hub(named, revision, token)


def _local(path: str) -> Location | None:
    try:
        with open(path, "rb") as file:
            start = file.read(len(_MAGIC))
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}.") from None
    if start != _MAGIC:
        if not path.lower().endswith(".gguf"):
            return None
        raise Refusal(
            f"{path} starts with {start!r}, so it is no GGUF file. It may be a web page or a Git "
            "LFS pointer. Download the file itself."
        )
    return _complete(Location(path), filter(os.path.isfile, Location(path).parts))


def _on_hub(named: re.Match[str], revision: str | None, token: Token) -> Location | None:
    repository, offline = named["repository"], hub.constants.HF_HUB_OFFLINE
    if named["commit"]:
        return Location(named["file"], repository, named["commit"], token)
    with _asking_the_hub(repository):
        # If the hub cannot be reached, this gives the commit that was downloaded last.
        commit = (
            hub.HfApi(token=token)
            .resolve_revision(repository, revision=revision, local_files_only=offline)
            .resolved
        )
        try:
            files = hub.list_repo_files(repository, revision=commit, token=token)
        except (OSError, httpx.TransportError):
            cached = hub.snapshot_download(
                repository, revision=commit, local_files_only=True, ignore_patterns="*"
            )
            files = _files_in(Path(cached))
    if not (named["tag"] or named["file"] or any(map(_is_model, files))):
        return None
    file = named["file"] or _choose(repository, files, named["tag"])
    return _complete(Location(file, repository, commit, token), files)


def _complete(location: Location, present: Iterable[str]) -> Location:
    if missing := sorted(set(location.parts) - set(present)):
        where = location.repository or os.path.dirname(location.file)
        raise Refusal(
            f"{where} lacks {', '.join(map(os.path.basename, missing))}. Check the name, and that "
            "every part of the model is there."
        )
    return Location(location.parts[0], location.repository, location.commit, location.token)


def _choose(place: str, files: Iterable[str], tag: str | None) -> str:
    models = {_PART.sub("", file): file for file in sorted(files) if _is_model(file)}
    wanted = re.escape(tag or _USUAL)
    patterns = [rf"(^|[-._/]){wanted}\.gguf$", rf"(^|[-./]){wanted}[-./]"]
    for pattern in patterns if tag else [*patterns, ""]:
        found = [name for name in models if re.search(pattern, name, re.IGNORECASE)]
        if len(found) == 1:
            return models[found[0]]
        if found:
            break
    listed = ", ".join(found or models) or "no GGUF model"
    raise Refusal(
        f"{place} has not exactly one model of the type {tag or _USUAL}, but {listed}. Name one as "
        f"{place}/FILE.gguf."
    )


def _is_model(file: str) -> bool:
    name = os.path.basename(file).lower()
    return name.endswith(".gguf") and not re.search("mmproj|^mtp-|^imatrix", name)


def _local_folder(model: str) -> Path | None:
    """FOLDER:TYPE, or a folder that has GGUF files and no other form of a model."""
    if os.path.isdir(model):
        is_other = any(Path(model, each).exists() for each in ("config.json", "params.json"))
        return Path(model) if not is_other and any(Path(model).glob("*.[gG][gG][uU][fF]")) else None
    folder = model.rpartition(":")[0]
    return Path(folder) if os.path.isdir(folder) and not os.path.exists(model) else None


def _files_in(folder: Path) -> list[str]:
    return [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]


@contextmanager
def _asking_the_hub(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, httpx.HTTPError) as error:
        reason = " ".join(str(error).split())[:300]
        raise Refusal(
            f"{name} is not on this machine, and the hub did not give it: {reason} Check the name, "
            "the network and HF_TOKEN."
        ) from error
