"""From what the user named to the files of one GGUF model, on this machine."""

import glob
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.folder import NOT_WEIGHTS
from cypris_workers.checkpoint.gguf.header import has_magic
from cypris_workers.checkpoint.repository import Repository, matches

PART_NUMBER = re.compile(r"-\d{5}-of-(\d{5})(?=(\.gguf)?$)", re.IGNORECASE)
TYPE_LABEL = re.compile(r"(?<![a-z0-9])([it]?q\d(_[a-z0-9]{1,3})+|b?fp?(16|32))(?![a-z0-9_])", re.IGNORECASE)
OTHER_WEIGHTS = re.compile(r".*\.safetensors|(pytorch_)?model([-_].*)?\.(bin|pt)")
LISTING_SECONDS = 10

log = logging.getLogger(__name__)


def locate(repository: Repository, *, preferred: bool) -> list[Path]:
    """The parts in order; or none, if the model is not GGUF. The name may end in :TAG, to pick among several."""
    repository, names = choose_parts(repository, preferred=preferred)
    if not names:
        return []
    found = repository.fetch([glob.escape(name) for name in names])
    return all_present([found / name for name in names])


def choose_parts(repository: Repository, *, preferred: bool) -> tuple[Repository, list[str]]:
    """As `locate`, but only where the parts are and what they are called there."""
    given, tag = os.path.expanduser(repository.name), None
    if os.path.isfile(given):
        path = Path(given)
        is_gguf = preferred or path.suffix.lower() == ".gguf" or has_magic(path)
        return Repository(str(path.parent)), _part_names(path.name) if is_gguf else []
    if ":" in given and not os.path.isdir(given):
        name, _, tag = repository.name.rpartition(":")
        repository = replace(repository, name=name)
    if os.path.isdir(folder := os.path.expanduser(repository.name)):
        files = _list_folder(Path(folder))
    elif repository.may_be_on_hub:
        files = _list_hub(repository, wanted=preferred or tag is not None)
    elif tag is None and given.lower().endswith(".gguf"):
        raise StartupError(f"the file {os.path.abspath(given)} does not exist (on the hub, write OWNER/MODEL:FILE)")
    else:
        return repository, []

    files = {name: is_gguf for name, is_gguf in files.items() if not matches(name, repository.ignored)}
    models = _models(files)
    if tag is None and (not models or (_has_other_weights(files) and not preferred)):
        return repository, []
    return repository, _part_names(_choose(repository.name, models, tag))


def _list_folder(folder: Path) -> dict[str, bool]:
    """Whether each file is GGUF. A large model's parts often have a subfolder."""
    names = [name for pattern in ("*", "*/*") for name in glob.glob(pattern, root_dir=folder)]
    files = [name for name in names if os.path.isfile(folder / name)]
    return {name: name.lower().endswith(".gguf") or has_magic(folder / name) for name in files}


def _list_hub(repository: Repository, wanted: bool) -> dict[str, bool]:
    """As `_list_folder`. Unless GGUF is `wanted`, a model whose other weights are cached costs no request."""
    if repository.use_modelscope:
        return _by_suffix(repository.modelscope.list_files())
    from huggingface_hub import HfApi, snapshot_download  # Slow to import, and a folder does not need it.

    name, revision = repository.name, repository.revision
    try:
        snapshot = snapshot_download(
            name, revision=revision, cache_dir=repository.download_dir, allow_patterns=[], local_files_only=True
        )
        cached = _list_folder(Path(snapshot))
    except (OSError, ValueError):
        cached = {}
    if _has_other_weights(cached) and not wanted:
        return cached
    try:
        siblings = HfApi().model_info(name, revision=revision, timeout=LISTING_SECONDS).siblings or []
    except Exception:  # The hub's HTTP library, and so its errors, vary by release.
        if any(cached.values()):
            log.warning("The hub did not list the files of %s, so only those in the cache are known.", name)
        elif wanted:
            repository.fetch([])  # It fails too, and says why.
        return cached
    return _by_suffix(sibling.rfilename for sibling in siblings)


def _by_suffix(names: Iterable[str]) -> dict[str, bool]:
    return {name: name.lower().endswith(".gguf") for name in names}


def _models(files: dict[str, bool]) -> list[str]:
    """Each by its first part. Where a model is there both whole and in parts, the whole file stands for it."""
    firsts = {_part_names(name)[0] for name, is_gguf in files.items() if is_gguf and not _is_side_file(name)}
    return sorted({whole if (whole := PART_NUMBER.sub("", name)) in firsts else name for name in firsts})


def _has_other_weights(files: dict[str, bool]) -> bool:
    """llama.cpp's older files and its importance matrices end in .bin too, so only the usual names count."""
    others = [name for name, is_gguf in files.items() if not is_gguf and "/" not in name]
    return "config.json" in others and any(OTHER_WEIGHTS.fullmatch(n) and not n.startswith(NOT_WEIGHTS) for n in others)


def _is_side_file(name: str) -> bool:
    """A vision projector, or an importance matrix. A model that was made with the latter may say so too."""
    name = Path(name).name.lower()
    return "mmproj" in name or ("imatrix" in name and not TYPE_LABEL.search(name))


def _choose(source: str, models: list[str], tag: str | None) -> str:
    fitting = _matching(models, tag) if tag else models
    if len(fitting) == 1:
        return fitting[0]
    if not models:
        raise StartupError(f"{source} has no GGUF model")
    problem = "several GGUF models" if fitting else "no GGUF model"
    choices = _tags(fitting or models, models)
    raise StartupError(
        f"{source} has {problem}{f' named {tag}' if tag else ''}: pick one of {', '.join(choices)}, "
        f"as in {source}:{choices[0]}"
    )


def _matching(models: list[str], tag: str) -> list[str]:
    """A tag is a file's name, or whole words of it: Q6_K is not in Q6_K_L, nor F16 in BF16."""
    tag = _part_names(tag)[0] if _part_names(tag)[0] in models else PART_NUMBER.sub("", tag)
    words = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9_])", re.IGNORECASE)
    return [tag] if tag in models else [name for name in models if words.search(name)]


def _tags(names: Iterable[str], models: list[str]) -> list[str]:
    """For each, its type if that tells it from the other models, or else its name."""
    labels = {name: TYPE_LABEL.search(Path(name).name) for name in names}
    return [label[0] if label and _matching(models, label[0]) == [name] else name for name, label in labels.items()]


def _part_names(name: str) -> list[str]:
    """The names of all the parts, from that of any."""
    if not (number := PART_NUMBER.search(name)) or not (count := int(number[1])):
        return [name]
    return [PART_NUMBER.sub(f"-{index + 1:05}-of-{count:05}", name) for index in range(count)]


def all_present(paths: list[Path]) -> list[Path]:
    for number, path in enumerate(paths, 1):
        if not os.path.isfile(path):
            raise StartupError(f"{path} is missing: it is part {number} of the model's {len(paths)}")
    return paths
