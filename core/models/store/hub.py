"""Reading models from the Hugging Face Hub, with its failures put in plain words."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import HfApi, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from tqdm import tqdm

from core.backends.openvino import MODEL_FILE
from core.errors import UserError
from core.models.store.source import (
    CONVERTED_WEIGHTS,
    Source,
    describe_converted,
    estimate_parameters,
    generation_file,
    inspect_folder,
    local_folder,
    require_weights,
    weight_files,
)
from core.progress import Progress, Report, size_text

SMALL_FILE = re.compile(r"[^/]+\.(json|txt|jinja|model|py|tiktoken)|openvino_model\.xml")
TOKENIZER_FILE = re.compile(r"tokenizer\.json|vocab\..+|.+\.(model|tiktoken)")
SHARD = re.compile(r"-\d+-of-(\d+)\.")


class DownloadError(UserError):
    """A failure that says nothing against the model, so that what is already on disk may still be used."""


def inspect(name: str) -> Source:
    """A model as it was given. Of one on the Hub, fetch the configuration and tokenizer, and size up the weights."""
    try:
        return inspect_folder(name, folder) if (folder := local_folder(name)) else _inspect_online(name)
    except DownloadError as error:
        if source := on_disk(name):
            return source
        if _snapshot(name):
            raise UserError(f"{name} is only partly downloaded. {error}") from error
        raise


def on_disk(name: str) -> Source | None:
    """A model as it was given, if that takes no download."""
    folder = local_folder(name) or _snapshot(name)
    return inspect_folder(name, folder) if folder and (local_folder(name) or _is_complete(folder)) else None


def fetch_generation_file(name: str) -> Path | None:
    """The file with a model's generation config, from the Hub only if its small files aren't among the downloads."""
    folder = local_folder(name) or _snapshot(name)
    if folder and any(TOKENIZER_FILE.fullmatch(file.name) for file in folder.iterdir()):
        return generation_file(folder)
    with suppress(UserError):
        return generation_file(_inspect_online(name, patience=3).folder)
    return None


def download(source: Source, report: Report) -> None:
    total, done = sum(source.downloads.values()), 0

    class Meter(tqdm):
        def __init__(self, *_: Any, initial: int = 0, **__: Any) -> None:
            super().__init__(disable=True)
            self.update(initial)

        def update(self, n: float | None = 1) -> None:
            nonlocal done
            done = min(total, done + int(n or 0))
            report(Progress(f"Downloading {source.name}: {size_text(done)} of {size_text(total)}", done / total))

    with _plain_errors(source.name):
        for file in source.downloads:
            hf_hub_download(source.name, file, revision=source.revision, tqdm_class=Meter)


def _snapshot(name: str) -> Path | None:
    config = try_to_load_from_cache(name, "config.json")
    return Path(config).parent if isinstance(config, str) else None


def _is_complete(snapshot: Path) -> bool:
    files = [file.name for file in snapshot.iterdir() if file.exists()]
    weights = weight_files(files)
    if not weights or not any(map(TOKENIZER_FILE.fullmatch, files)):
        return False
    if {MODEL_FILE, CONVERTED_WEIGHTS} & set(weights):
        return len(weights) == 2
    if shards := [int(found[1]) for found in map(SHARD.search, weights) if found]:
        return len(shards) >= min(shards) and any(file.endswith(".index.json") for file in files)
    return True


def _inspect_online(name: str, patience: float = 20) -> Source:
    with _plain_errors(name):
        info = HfApi().model_info(name, timeout=patience)  # fails at once offline, where a download would retry
        files = [sibling.rfilename for sibling in info.siblings or []]
        weights = [file for file in require_weights(name, files) if file != MODEL_FILE]
        folder = Path(hf_hub_download(name, "config.json")).parent
        for file in filter(SMALL_FILE.fullmatch, files):
            hf_hub_download(name, file, revision=folder.name)
        sizes = {file: get_hf_file_metadata(hf_hub_url(name, file, revision=folder.name)).size or 1 for file in weights}
    converted, size = MODEL_FILE in files, sum(sizes.values())
    parameters, precision = info.safetensors.total if info.safetensors else estimate_parameters(size, folder), ""
    if converted:
        parameters, precision = describe_converted(folder, has_weights=False)
    missing = {file: size for file, size in sizes.items() if not (folder / file).exists()}
    return Source(name, folder, parameters, converted, size, missing, folder.name, precision, came_converted=converted)


@contextmanager
def _plain_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Xet raises a bare RuntimeError, and a proxy's page breaks the client in many ways
        # The client wraps most refusals of a file in "can't find it locally".
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
        if isinstance(cause, errors.GatedRepoError):
            raise UserError(f"{name} is gated. Accept its terms on its Hub page, then run `hf auth login`.") from error
        if isinstance(cause, errors.RepositoryNotFoundError):
            advice = "Check the spelling. If it is private, run `hf auth login` first."
            raise UserError(f"No model called {name} was found, as a folder or on the Hub. {advice}") from error
        raise DownloadError(f"The download failed for {name}: {_explain(cause)}") from error


def _explain(error: BaseException) -> str:
    said = re.sub(r"(https?://[^\s?]+)\?[^\s)]*", r"\1", " ".join(str(error).split()))[:300]  # queries are signed
    if isinstance(error, (httpx.TransportError, errors.OfflineModeIsEnabled)):
        return f"the Hub can't be reached ({said}). Connect once and run `prepare`; after that no network is needed."
    if isinstance(error, errors.HfHubHTTPError):
        if error.response.status_code == 403:
            return "the Hub or a proxy denies access. If the model is gated, accept its terms and run `hf auth login`."
        is_page = "html" in error.response.headers.get("Content-Type", "")
        said = f"{'a web page' if is_page else 'the Hub'} answered {error.response.status_code}"
    elif isinstance(error, json.JSONDecodeError):
        said = "a web page came in place of the Hub's answer, as when a network wants a login"
    return f"{said.rstrip('.') or type(error).__name__}. Check the network, any proxy, and the disk of HF_HOME."
