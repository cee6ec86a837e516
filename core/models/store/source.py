"""What a Hub id or folder holds, learned without touching its weights."""

import hashlib
import json
import math
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from core.backends.openvino import MODEL_FILE
from core.errors import UserError

CONVERTED_WEIGHTS = "openvino_model.bin"
GENERATION_FILE = "generation_config.json"
TOKENIZER_OR_CODE = re.compile(
    r"(tokenizer|vocab).*|merges\.txt|(special_tokens_map|added_tokens)\.json|.*\.(jinja|model|tiktoken|py)"
)
HUB_PAGE = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)")
LFS_POINTER = b"version https://git-lfs"
MAY_BE_IN_LFS = re.compile(r"tokenizer\.(json|model)|vocab\.json|merges\.txt")


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path  # holds the configuration and the tokenizer, and perhaps not yet the weights
    parameters: int
    converted: bool  # for OpenVINO
    weights_bytes: int = 0
    downloads: dict[str, int] = field(default_factory=dict)  # files still to fetch, with their sizes
    revision: str | None = None
    precision: str = ""  # of converted or fused weights
    fused: Path | None = None  # the folder of its weights for the fused pass, if it is to run on that
    came_converted: bool = False  # it was given as a conversion, so it has no other precision
    original_generation_file: Path | None = None  # for a conversion that may have lost it

    @property
    def short_name(self) -> str:
        """A Hub id, or a folder's name without its path."""
        return folder.name if (folder := Path(self.name).expanduser().resolve()).is_dir() else self.name

    @property
    def checkpoint_bytes(self) -> int:
        """Of its weights as transformers loads them, at 16 bits or more."""
        return max(self.weights_bytes, 2 * self.parameters)

    @property
    def config(self) -> dict[str, Any]:
        """As it was saved."""
        return read_json(self.folder / "config.json")

    @cached_property
    def resolved_config(self) -> dict[str, Any]:
        """As transformers understands it: with the family's defaults, and without a window that is switched off."""
        from transformers import CONFIG_MAPPING

        config = self.config
        if config.get("model_type") not in CONFIG_MAPPING:
            return config
        family = CONFIG_MAPPING[config["model_type"]]
        try:
            resolved = dict(family.from_pretrained(self.folder).to_dict())
        except Exception as error:  # its validators raise errors of many kinds
            raise UserError(f"transformers can't use the config.json of {self.name}: {error}") from error
        if hasattr(family, "layer_types") and set(resolved["layer_types"] or []) == {"full_attention"}:
            resolved["sliding_window"] = None
        return resolved

    @property
    def trained_length(self) -> int | None:
        return _least(map(self.resolved_config.get, ("max_position_embeddings", "n_positions", "max_seq_len")))

    @property
    def attention_window(self) -> int | None:
        """How many tokens its most local layers attend to: a sliding window, or a chunk."""
        config = self.resolved_config
        local = config.get("window_size") if "local" in str(config.get("attention_types")) else None  # GPT-Neo
        return _least([config.get("sliding_window"), local, config.get("attention_chunk_size")])

    @property
    def max_context(self) -> int | None:
        """The trained length, or less where a longer text would change what the KV cache already holds."""
        config = self.resolved_config
        limits = [self.trained_length, self.attention_window]  # a cache that wraps can't be rolled back
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if (rope.get("rope_type") or rope.get("type")) in ("longrope", "su"):
            # Past this length LongRoPE rotates every position anew, and the cached keys would be stale.
            limits += [each.get("original_max_position_embeddings") for each in (config, rope)]
        return _least(limits)

    def context_within(self, wanted: int) -> int:
        return min(wanted, self.max_context or wanted)

    @property
    def cache_values_per_token(self) -> int:
        """The keys and values that a token adds to the KV cache, or 0 where the configuration doesn't tell."""
        config = self.resolved_config

        def size(*names: str) -> int:
            return _least(map(config.get, names)) or 0

        heads = size("num_attention_heads", "n_head", "n_heads", "num_heads") or 1
        head_size = size("head_dim") or size("hidden_size", "n_embd", "d_model") // heads
        shared_heads = 1 if config.get("multi_query") else size("num_key_value_heads", "num_kv_heads") or heads
        return 2 * size("num_hidden_layers", "n_layer", "n_layers", "num_layers") * shared_heads * head_size

    @property
    def generation_file(self) -> Path:
        return self.original_generation_file or generation_file(self.folder)

    @property
    def generation_config(self) -> dict[str, Any]:
        return read_json(self.generation_file)

    @property
    def repetition_penalty(self) -> float:
        penalty = self.generation_config.get("repetition_penalty")
        if penalty is None:
            return 1.0
        if type(penalty) not in (int, float) or not 0.1 <= penalty <= 5:
            raise self._nonsense(self.generation_file, "repetition_penalty", "a number from 0.1 to 5 (1 is off)")
        return float(penalty)

    @property
    def stop_tokens(self) -> frozenset[int]:
        stops: set[int] = set()
        for file in (self.folder / "config.json", self.generation_file):
            named = read_json(file).get("eos_token_id")
            tokens = [token for token in (named if isinstance(named, list) else [named]) if token is not None]
            if any(type(token) is not int for token in tokens):
                raise self._nonsense(file, "eos_token_id", "a token's id, or a list of ids")
            stops.update(tokens)
        return frozenset(stops)

    def _nonsense(self, file: Path, key: str, expected: str) -> UserError:
        return UserError(
            f"The {file.name} of {self.name} sets {key} to {json.dumps(read_json(file)[key]):.80}, and it must be "
            f"{expected}. Correct it in the model's folder, or in a copy, and give that folder."
        )


def _least(sizes: Iterable[Any]) -> int | None:
    return min((size for size in sizes if isinstance(size, int) and size > 0), default=None)


def generation_file(folder: Path) -> Path:
    return folder / (GENERATION_FILE if (folder / GENERATION_FILE).exists() else "config.json")


def copy_small_files(model: Path, out: Path) -> None:
    """All that a start needs but the weights and config.json, so that the download may be deleted."""
    for file in model.iterdir():
        if file.is_file() and TOKENIZER_OR_CODE.fullmatch(file.name):
            shutil.copyfile(file, out / file.name)
    # transformers won't save one with a harmless flaw, and the exporter then makes one up, without its stop tokens.
    shutil.copyfile(generation_file(model), out / GENERATION_FILE)


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Can't read {file} ({error}). Save or download the model again.") from error


def local_folder(name: str) -> Path | None:
    """The folder that `name` stands for, or None for a Hub id."""
    # Unlike Path's, these never raise, whatever was typed.
    path = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return Path(path).resolve()
    if os.path.isfile(path):  # noqa: PTH113
        if name.endswith(".gguf"):
            require_weights(name, [name])
        raise UserError(f"{name} is a file. Give the folder that holds it, with config.json and the tokenizer.")
    if page := HUB_PAGE.match(name):
        raise UserError(f"{name} is a web address. Give the model's id: {page[1]}")
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise UserError(
            f"{name[:200]!r} is neither a folder nor a Hub id. Give a model's folder, or an id like OWNER/NAME."
        ) from None
    return None


def identity(name: str) -> str:
    """What a conversion is stored under. A folder's changes with its files."""
    folder = local_folder(name)
    if folder is None:
        return name
    relevant = [file for file in folder.iterdir() if file.is_file() and file.suffix != ".md"]
    files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in relevant]
    return f"{folder}@{hashlib.sha256(repr(sorted(files)).encode()).hexdigest()[:12]}"


def weight_files(names: list[str]) -> list[str]:
    """The one set of weights to use, of those that a repository may hold."""
    safetensors = r"model\.safetensors", r"model.*\.safetensors"
    for pattern in (r"openvino_model\.(xml|bin)", *safetensors, r"pytorch_model.*\.bin"):
        if found := [name for name in names if re.fullmatch(pattern, name) and "/" not in name]:
            return found
    return []


def require_weights(name: str, files: list[str]) -> list[str]:
    if (weights := weight_files(files)) and "config.json" in files:
        return weights
    if "adapter_config.json" in files:
        raise UserError(
            f"{name} is a LoRA adapter, and not a whole model. Merge it into its base model with PEFT's "
            "merge_and_unload(), save that with its tokenizer, and give the new folder."
        )
    if kinds := {"GGUF", "ONNX"} & {file.rpartition(".")[2].upper() for file in files}:
        raise UserError(
            f"{name} holds {min(kinds)} weights, which Draftrace can't read. "
            "Give the id of the transformers model that they were made from. Draftrace quantizes it."
        )
    raise UserError(
        f"{name} holds no model: it needs config.json and weights. "
        "Give a model written by save_pretrained() or by optimum-cli export openvino."
    )


def inspect_folder(name: str, folder: Path) -> Source:
    try:
        files = sorted(file.name for file in folder.iterdir() if file.is_file())
        weights = require_weights(str(folder), files)
        for file in [*weights, *filter(MAY_BE_IN_LFS.fullmatch, files)]:
            with (folder / file).open("rb") as stream:
                if stream.read(len(LFS_POINTER)) == LFS_POINTER:
                    advice = "Install git-lfs and run `git lfs pull` in that folder, or give the model's Hub id."
                    raise UserError(f"{folder / file} is only a Git LFS pointer. {advice}")
        size = sum((folder / file).stat().st_size for file in weights if file != MODEL_FILE)
    except OSError as error:
        raise UserError(f"Can't read {error.filename}: {error.strerror}. Check its permissions.") from error
    if MODEL_FILE in weights:
        parameters, precision = describe_converted(folder)
        return Source(name, folder, parameters, True, size, precision=precision, came_converted=True)
    return Source(name, folder, estimate_parameters(size, folder), False, size)


def estimate_parameters(size: int, folder: Path) -> int:
    config = read_json(folder / "config.json")
    return size // (2 if "16" in str(config.get("dtype") or config.get("torch_dtype")) else 4)


def describe_converted(folder: Path, has_weights: bool = True) -> tuple[int, str]:
    """A converted model's parameter count, and the precision that most of its layers have."""
    names = {"i8": "int8", "u8": "int8", "f16": "fp16", "bf16": "fp16", "f32": "fp32"}
    counts: Counter[str] = Counter()
    try:
        nodes = ElementTree.parse(folder / MODEL_FILE).iterfind(".//layer[@type='Const']/data")
        constants = {int(node.attrib["offset"]): node.attrib for node in nodes}  # tied weights share an offset
        needed = max(offset + int(constant["size"]) for offset, constant in constants.items())
        if has_weights and (folder / CONVERTED_WEIGHTS).stat().st_size < needed:
            raise ValueError("its weights are cut short")
        for constant in constants.values():
            kind, shape = constant["element_type"], [int(size) for size in constant["shape"].split(",") if size]
            if shape and shape[-1] > 1 and math.prod(shape[:-1]) > 1:  # a matrix, and not its scales
                counts["int4" if kind.endswith("4") and kind != "i64" else names.get(kind, kind)] += math.prod(shape)
        return counts.total(), "int4" if counts["int4"] else max(counts, key=lambda kind: counts[kind])
    except (OSError, ValueError, KeyError, ElementTree.ParseError) as error:
        raise UserError(f"The OpenVINO model in {folder} is damaged ({error}). Export it again.") from error
