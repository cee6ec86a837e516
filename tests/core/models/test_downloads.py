"""A download that fails says so, with its cause, and a whole one needs no Hub."""

import errno
import json
from pathlib import Path

import httpx
import pytest
from huggingface_hub import constants, file_download

from core import UserError, load_pair
from core.models.store import hub
from core.models.store.conversions import entries
from core.progress import silent
from tests.cli import draftrace

OFFLINE = httpx.ConnectError("no route")
PAGE = "<html>Log in to the hotel's Wi-Fi</html>"


@pytest.mark.parametrize(
    ("outage", "cause"),
    [
        (OFFLINE, r"the Hub can't be reached \(no route\)"),
        (httpx.ProxyError("407 Proxy Authentication Required"), "407 Proxy"),
        (httpx.TooManyRedirects("Exceeded maximum allowed redirects."), "maximum allowed redirects"),
        (httpx.Response(200, html=PAGE), "a web page"),
        (httpx.Response(404, html=PAGE), "a web page answered 404"),
        (httpx.Response(200, json=["blocked"]), "Check the network, any proxy"),
        (httpx.Response(503), "the Hub answered 503"),
    ],
)
def test_a_failure_to_list_the_files(outage, cause, model_hub):
    model_hub.outage = outage
    with pytest.raises(UserError, match=f"^The download failed for someone/model: .*{cause}"):
        load_pair(target="someone/model")


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        (httpx.Response(403), "denies access.*accept its terms"),
        (httpx.Response(403, headers={"X-Error-Code": "GatedRepo"}), "is gated. Accept its terms"),
        (httpx.Response(401, headers={"X-Error-Code": "GatedRepo"}), "is gated. Accept its terms"),
        (httpx.Response(200, html=PAGE), "The download failed.*proxy"),
    ],
)
def test_a_refusal_of_the_files(refusal, message, whole, model_hub):
    model_hub.file_refusal = refusal
    with pytest.raises(UserError, match=message):
        load_pair(target=model_hub.add("someone/model", whole))


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (
            RuntimeError("CAS service error : 503 for url (https://cas/x?Signature=secret)"),
            "503 for url (https://cas/x)",
        ),
        (RuntimeError(f"I/O error: No space left (os error {errno.ENOSPC})"), "No space left"),
        (
            OSError(errno.EROFS, "Read-only file system"),
            "Read-only file system. Check the network, any proxy, and the disk of HF_HOME",
        ),
        (OSError("Consistency check failed: file should be of size 9"), "of size 9. Check the network"),
        (httpx.ReadError("Connection reset"), "Connection reset"),
    ],
)
def test_a_failure_in_the_weights(error, cause, whole, model_hub, monkeypatch):
    fetch = file_download.http_get

    def fetch_or_fail(url, *arguments, **options):
        if url.endswith(".safetensors"):
            raise error
        fetch(url, *arguments, **options)

    monkeypatch.setattr(file_download, "http_get", fetch_or_fail)
    ran = draftrace("race", "Hi", "--target", model_hub.add("someone/model", whole))
    assert (ran.code, entries()) == (2, [])
    assert cause in ran.err.partition("Error: The download failed for someone/model: ")[2]


def shard(folder):
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    (folder / names[1]).write_bytes((folder / "model.safetensors").rename(folder / names[0]).read_bytes())
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(names))}))
    return folder


@pytest.mark.parametrize(
    "missing", ["openvino_model.bin", "model.safetensors", "model-00002-of-00002.safetensors", "tokenizer.json"]
)
@pytest.mark.parametrize("outage", [OFFLINE, httpx.Response(200, html=PAGE)])
def test_without_the_hub_a_whole_download_is_used_and_a_partial_one_is_called_so(
    missing, outage, folder, converted, model_hub
):
    files = converted if "openvino" in missing else shard(folder) if "-of-" in missing else folder
    name = model_hub.add("someone/model", files)
    hub.download(source := hub.inspect(name), silent)
    model_hub.outage = outage
    assert hub.inspect(name).folder == source.folder
    assert source.folder.is_relative_to(Path(constants.HF_HUB_CACHE))
    (source.folder / missing).unlink()
    with pytest.raises(UserError, match=r"^someone/model is only partly downloaded\. The download failed"):
        load_pair(target=name)
