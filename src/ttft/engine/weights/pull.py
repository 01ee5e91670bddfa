"""From what the user calls a model to a GGUF file on disk."""

import hashlib
import os
import re
import tempfile
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from ttft.engine.cache_keys import cache_home
from ttft.errors import InputError
from ttft.extras import require_llama
from ttft.predict.gguf_header import SHARD_NUMBER

DEFAULT_QUANTIZATION = "q8_0"
QUANTIZATIONS = ("f16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0")
_MOST_LISTED_FILES = 12
_CONVERTED_FILE = re.compile(r"[^/]*\.(json|jinja)|model[^/]*\.safetensors")
_LATER_SHARD = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")


def pull(model: str, quantization: str | None = None) -> Path:
    """Return the GGUF for a file, a folder or a hub repository, converting once if need be."""
    quantization = quantization.lower() if quantization else None
    path = Path(model).expanduser()
    try:
        if path.is_file():
            return _local_file(path, quantization)
        if path.is_dir():
            return _local_folder(path.resolve(), quantization)
        if model.endswith(".gguf") or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
            raise InputError(
                f"No such file or folder: {model}. A hub repository is written as owner/name."
            )
        return _from_hub(model, quantization)
    except OSError as error:
        raise InputError(f"Can't prepare {model}: {error}.") from None


def _local_file(path: Path, quantization: str | None) -> Path:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise InputError(f"{path} is not a GGUF file. For safetensors, name their folder.")
    if quantization is None or quantization in path.name.lower():
        return path.absolute()
    target = _cached_path(f"{path.stem}-{_fingerprint([path])}", quantization)
    return target if target.exists() else _build(path, target, quantization)


def _local_folder(folder: Path, quantization: str | None) -> Path:
    files = sorted(path for path in folder.iterdir() if path.is_file())
    names = [path.name for path in files]
    if not _has_safetensors(names):
        return folder / _choose_gguf(names, quantization, str(folder))
    quantization = quantization or DEFAULT_QUANTIZATION
    target = _cached_path(f"{folder.name}-{_fingerprint(files)}", quantization)
    return target if target.exists() else _build(folder, target, quantization)


def _from_hub(repository: str, quantization: str | None) -> Path:
    target = _cached_path(repository.replace("/", "--"), quantization or DEFAULT_QUANTIZATION)
    if target.exists():
        # A link stands for a downloaded GGUF, whose other shards lie beside it.
        return target.readlink() if target.is_symlink() else target

    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub as hub

    from ttft.engine.weights.convert import read_config

    try:
        names = hub.list_repo_files(repository)
        if _has_safetensors(names):
            _check_quantization(quantization or DEFAULT_QUANTIZATION)
            # Refuse an unknown family before its weights are fetched.
            read_config(Path(hub.hf_hub_download(repository, "config.json")), repository)
            name = None
            wanted = [each for each in names if _CONVERTED_FILE.fullmatch(each)]
        else:
            name = _choose_gguf(names, quantization, repository)
            wanted = [
                each for each in names if SHARD_NUMBER.sub("", each) == SHARD_NUMBER.sub("", name)
            ]
        # File by file, as a snapshot lists the files by commit, which not every mirror can do.
        paths = {each: Path(hub.hf_hub_download(repository, each)) for each in wanted}
    except InputError:
        raise
    except Exception as error:  # The hub's client raises those of whichever HTTP library it has.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"Can't fetch {repository} from Hugging Face ({reason}). Check the name and the "
            "network; a gated model needs HF_TOKEN."
        ) from None
    if name is None:
        return _build(paths["config.json"].parent, target, quantization or DEFAULT_QUANTIZATION)
    target.unlink(missing_ok=True)
    target.symlink_to(paths[name])
    return paths[name]


def _has_safetensors(names: list[str]) -> bool:
    return any(re.fullmatch(r"model[^/]*\.safetensors", name) for name in names)


def _choose_gguf(names: list[str], quantization: str | None, place: str) -> str:
    ggufs = [name for name in names if name.endswith(".gguf") and "mmproj" not in name.lower()]
    ggufs = [name for name in ggufs if not _LATER_SHARD.search(name)]
    if not ggufs:
        raise InputError(f"{place} holds neither a GGUF nor model.safetensors.")
    if len(ggufs) == 1 and quantization is None:
        return ggufs[0]
    wanted = quantization or DEFAULT_QUANTIZATION
    matches = [name for name in ggufs if re.search(rf"(?i)(^|[-._/]){re.escape(wanted)}[-.]", name)]
    if not matches:
        listing = ", ".join(ggufs[:_MOST_LISTED_FILES])
        raise InputError(f"{place} has no {wanted} file. Choose with --quantize from: {listing}.")
    return min(matches, key=len)


def _fingerprint(files: list[Path]) -> str:
    """Changes when a local model is edited, so that it is converted again."""
    facts = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]


def _cached_path(name: str, quantization: str) -> Path:
    if not re.fullmatch(r"\w+", quantization):
        _check_quantization(quantization)
    folder = cache_home() / "models"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{name}.{quantization}.gguf"


def _check_quantization(name: str) -> None:
    if name not in QUANTIZATIONS:
        raise InputError(f"Can't quantise to {name!r}. Choose from: {', '.join(QUANTIZATIONS)}.")


def _build(source: Path, target: Path, quantization: str) -> Path:
    """Work in a scratch folder, so that an interrupted run leaves no half-written model."""
    from ttft.engine.weights.convert import DIRECT_QUANTIZATIONS, convert

    _check_quantization(quantization)
    is_direct = source.is_dir() and quantization in DIRECT_QUANTIZATIONS
    if not is_direct:
        require_llama(f"Quantising this to {quantization} needs llama.cpp.")
    with (
        tempfile.TemporaryDirectory(dir=target.parent) as scratch,
        Progress(console=Console(stderr=True)) as progress,
    ):
        if source.is_dir():
            task = progress.add_task("Converting to GGUF")
            folder = source
            source = Path(scratch) / "converted.gguf"
            convert(
                folder,
                source,
                quantization if is_direct else "f16",
                lambda n, total: progress.update(task, completed=n, total=total),
            )
            if is_direct:
                return source.replace(target)
        from ttft.engine.backends.llama import quantize

        task = progress.add_task(f"Quantising to {quantization}", total=None)
        result = Path(scratch) / "quantised.gguf"
        quantize(source, result, quantization)
        progress.update(task, completed=1, total=1)
        return result.replace(target)
