"""Files on the Hugging Face hub, as `hf://OWNER/NAME[@REVISION][/PATH]` names them."""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from epaudit.base import progress
from epaudit.base.errors import EpauditError, needed
from epaudit.base.scratch import part_folder

# A Path has made one slash of the two, or a backslash.
_ADDRESS = re.compile(r"hf:/+([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/+(.*?))?/*")
_CACHED = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})(?:/(.*))?")


class Place(NamedTuple):
    """A file or a folder in a repository."""

    repository: str
    revision: str
    path: str

    def __str__(self) -> str:
        revision = f"@{self.revision}" * bool(self.revision)
        return f"hf://{self.repository}{revision}/{self.path}".rstrip("/")


def is_address(text: object) -> bool:
    """Whether it is meant as one."""
    return str(text).startswith(("hf:/", "hf:\\"))


def place_of(path: Path) -> Place | None:
    """Where a file in the hub's cache came from."""
    found = _CACHED.fullmatch(path.absolute().as_posix())
    return found and Place(f"{found[1]}/{found[2]}", found[3], found[4] or "")


def cached(address: str) -> Path | None:
    """Where the hub's cache would have a file or a folder at one commit."""
    found = re.fullmatch(r"hf://([\w.-]+)/([\w.-]+)@([0-9a-f]{40})(?:/([^\0]*))?", address)
    if not found:
        return None
    return _folder_of(f"{found[1]}/{found[2]}") / "snapshots" / found[3] / f"./{found[4] or ''}"


def _constants() -> Any:
    return needed("huggingface_hub.constants", "text", "hf://")


def _folder_of(repository: str) -> Path:
    return Path(_constants().HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")


def bring_beside(model: Path, weights: Path) -> None:
    """ONNX Runtime refuses a link that leaves the model's folder, as one to a shared blob does.

    So the file itself takes the place of that link, which the cache allows.
    """
    if weights.resolve().parent in (model.resolve().parent, weights.parent.resolve()):
        return
    progress.say(f"copying {weights.name} beside its model")
    try:
        with part_folder(weights.parent) as folder:
            Path(shutil.copyfile(weights, folder / "unfinished")).replace(weights)
    except OSError as error:
        raise EpauditError(
            f"cannot copy {weights.name} beside its model in the hub's cache ({error.strerror}); "
            "download both with `hf download --local-dir`, and give that folder"
        ) from error


class Repository:
    """At one commit. `names` are its files."""

    def __init__(self, address: str) -> None:
        if not (found := _ADDRESS.fullmatch(address.replace("\\", "/"))):
            raise EpauditError(f"cannot read {address}; write hf://OWNER/NAME, or add /PATH")
        self.place = Place(found[1], unquote(found[2] or ""), found[3] or "")
        self._hub = needed("huggingface_hub", "text", "hf://")
        commit, self.names = self._in_the_cache() if _constants().HF_HUB_OFFLINE else self._listed()
        self.place = self.place._replace(revision=commit)

    def _listed(self) -> tuple[str, list[str]]:
        with self._asking():
            info = self._hub.model_info(self.place.repository, revision=self.place.revision or None)
        return info.sha, [file.rfilename for file in info.siblings or ()]

    def _in_the_cache(self) -> tuple[str, list[str]]:
        """A download by its commit leaves no note of the branch. Then the latest stands for it."""
        repository, revision, path = self.place
        folder = _folder_of(repository)
        branch, snapshots = folder / "refs" / (revision or "main"), folder / "snapshots"
        commits = [branch.read_text().strip()] if branch.is_file() else [revision] * bool(revision)
        if not revision:
            latest = sorted(snapshots.glob("*"), key=lambda each: -each.stat().st_mtime)
            commits += [each.name for each in latest]
        for commit in (each for each in commits if (snapshots / each / path).exists()):
            files = filter(Path.is_file, (snapshots / commit).rglob("*"))
            return commit, sorted(file.relative_to(snapshots / commit).as_posix() for file in files)
        raise EpauditError(
            f"{self.place} is not in the hub's cache, and HF_HUB_OFFLINE is set; unset that once"
        )

    def download(self, name: str) -> Path:
        """Into the hub's own cache, where it is kept for the next time."""
        repository, revision, _ = self.place
        if isinstance(
            known := self._hub.try_to_load_from_cache(repository, name, revision=revision), str
        ):
            return Path(known)
        progress.say(f"downloading {name} from {repository}")
        shows_bars = progress.log.isEnabledFor(logging.INFO)
        with self._asking(), nullcontext() if shows_bars else _without_bars(self._hub.utils):
            return Path(self._hub.hf_hub_download(repository, name, revision=revision))

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # its HTTP library, and so its errors, differ by release
            status = getattr(getattr(error, "response", None), "status_code", None)
            said = f"HTTP {status}" if status else str(error).partition("\n")[0]
            advice = (
                "check its name and revision, and run `hf auth login` if it is private or gated"
                if status in (401, 403, 404) or isinstance(error, ValueError)
                else "check the network and the disk, or give a folder that has it"
            )
            raise EpauditError(
                f"cannot get {self.place.repository} from the hub ({said}); {advice}"
            ) from error


@contextmanager
def _without_bars(utils: Any) -> Iterator[None]:
    were_off = utils.are_progress_bars_disabled()
    utils.disable_progress_bars()
    try:
        yield
    finally:
        if not were_off:
            utils.enable_progress_bars()
