"""From a Hugging Face repository to a GGUF file on disk.

Downloads live in Hugging Face's own cache, and converted files among its assets. There, a small pointer file,
written last, names the finished GGUF file: a model that has one needs no network.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import huggingface_hub as hub

_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16")
_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)", re.IGNORECASE)
_SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_DESCRIPTIONS = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def fetch(model: str) -> Path:
    """The GGUF file for "owner/name" or "owner/name:choice"."""
    repository, _, choice = model.partition(":")
    folder = hub.cached_assets_path("nessi", namespace=repository, subfolder="v1")
    pointer = folder / f"{quote(choice, safe='') or 'default'}.path"
    if file := _follow(pointer):
        return file
    with _turn(folder):
        if file := _follow(pointer):
            return file
        file = _prepare(_Repository(repository), choice, folder)
        with _atomically(pointer) as partial:
            partial.write_bytes(os.fsencode(file.absolute()))
        return file


class _Repository:
    """One revision of a repository, so that its files belong together."""

    def __init__(self, name: str) -> None:
        from huggingface_hub.errors import RepositoryNotFoundError

        self.name = name
        try:
            self.revision = hub.model_info(name, timeout=30).sha
            entries = list(hub.list_repo_tree(name, revision=self.revision, recursive=True))
        except RepositoryNotFoundError:
            raise ValueError(f"Hugging Face has no model {name}; a private one needs HF_TOKEN") from None
        except Exception as error:
            raise ValueError(f"cannot get {name} from Hugging Face: {error}") from None
        self.sizes = {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}

    def download(self, files: list[str]) -> list[Path]:
        # Some mirrors are set up with a timeout of years. The hub's client overflows a timer past 24 days.
        hub.constants.HF_HUB_ETAG_TIMEOUT = min(hub.constants.HF_HUB_ETAG_TIMEOUT, 86_400)
        return [Path(hub.hf_hub_download(self.name, file, revision=self.revision)) for file in files]

    def download_weights(self, files: list[str]) -> list[Path]:
        missing = [f for f in files if not hub.try_to_load_from_cache(self.name, f, revision=self.revision)]
        if missing:
            _say(f"Downloading {self.name} ({sum(self.sizes[file] for file in missing) / 1e6:,.0f} MB), once")
        return self.download(files)


def _prepare(repository: _Repository, choice: str, folder: Path) -> Path:
    # An mmproj file is the vision part of a model, and no model by itself.
    ggufs = [f for f in sorted(repository.sizes) if f.lower().endswith(".gguf") and "mmproj" not in f.lower()]
    if ggufs:
        return repository.download_weights(_choose(ggufs, choice))[0]
    if choice:
        raise ValueError(f"{repository.name} has no GGUF files to choose {choice!r} from")
    return _download_and_convert(repository, folder / "model.gguf")


def _choose(files: list[str], choice: str) -> list[str]:
    """The file with the wanted quantisation; of a split file, all parts."""
    models: dict[str, list[str]] = {}
    for file in files:
        models.setdefault(_PART.sub("", file), []).append(file)
    for wanted in [choice] if choice else [*_PREFERRED, "gguf"]:
        word = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?![a-z0-9_])", re.IGNORECASE)
        matches = [wanted] if wanted in models else [name for name in models if word.search(name)]
        if len(matches) == 1:
            return matches if matches[0] in files else models[matches[0]]
        if matches:
            break
    raise ValueError(f"name one of the repository's files after a colon: {', '.join(models)}")


def _download_and_convert(repository: _Repository, target: Path) -> Path:
    from huggingface_hub.utils import disable_progress_bars, tqdm  # type: ignore[attr-defined]

    from ._convert import convert, obstacle

    shards = [file for file in sorted(repository.sizes) if _SHARD.fullmatch(file)]
    if not shards or "config.json" not in repository.sizes:
        raise ValueError(f"{repository.name} has neither GGUF files nor a safetensors model")
    with disable_progress_bars():
        source = repository.download([file for file in _DESCRIPTIONS if file in repository.sizes])[0].parent
    if reason := obstacle(source):
        raise ValueError(f"cannot convert {repository.name}: {reason}. Use a GGUF repository of this model.")
    weights = repository.download_weights(shards)
    _say(f"Converting {repository.name} to {target}")
    total = sum(repository.sizes[shard] for shard in shards)
    bar = tqdm(total=total, unit="B", unit_scale=True, disable=None)  # type: ignore[no-untyped-call]
    with bar, _atomically(target) as partial:
        convert(source, weights, partial, bar.update)
        bar.update(total - bar.n)  # the files' headers
    return target


def _follow(pointer: Path) -> Path | None:
    if pointer.is_file() and (file := Path(os.fsdecode(pointer.read_bytes()))).is_file():
        return file
    return None


@contextmanager
def _turn(folder: Path) -> Iterator[None]:
    """Keep other processes out of `folder`. The lock lapses with its holder."""
    import filelock

    lock = filelock.FileLock(folder / "lock")
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        _say("Waiting for another process that is fetching this model")
        held = lock.acquire()
    with held:
        yield


@contextmanager
def _atomically(target: Path) -> Iterator[Path]:
    """Give a file to write, which becomes `target` only when whole. The caller holds the folder's lock."""
    partial = target.with_suffix(".partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
