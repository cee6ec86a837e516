"""Fused weights straight from a checkpoint. `jobs.run_job` calls this in a child process.

transformers' own model supplies what each product sees of a calibration text, and the logits that every start checks
the fused pass against. It is built without weights, and each product reads its rows from the checkpoint as it needs
them. So memory follows the model's width, and not its depth.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import numpy as np
import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM

from core.backends.derived import save_reference
from core.backends.fused import weights
from core.backends.llama import Checkpoint, linears
from core.backends.quantization import Floats
from core.models.store.checks import missing_weights
from core.models.store.source import weight_files

ROWS = 2048  # of a matrix, in memory at once
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class DiskTensor:
    """A tensor of a checkpoint. Slicing reads those rows, as 32-bit floats."""

    def __init__(self, file: Path, name: str, pickled: Any = None) -> None:
        self._open = lambda: safe_open(file, "pt").get_slice(name) if pickled is None else pickled
        self.shape = tuple(self._open().get_shape() if pickled is None else pickled.shape)

    def __getitem__(self, rows: slice) -> Floats:
        start, stop, _ = rows.indices(self.shape[0])
        return np.asarray(self._open()[start:stop].float())  # opened anew, so that pages once read don't stay mapped


@torch.no_grad()
def fuse_checkpoint(model: str, out: str, bits: int, calibration: list[int], sample: list[int], threads: int) -> None:
    torch.set_num_threads(threads)
    config, tensors = AutoConfig.from_pretrained(model), dict(_tensors(Path(model)))
    if config.tie_word_embeddings and (tied := tensors.get(EMBEDDINGS) or tensors.get(HEAD)):
        tensors = {EMBEDDINGS: tied, HEAD: tied} | tensors
    config.tie_word_embeddings = config.use_cache = False
    original = _streaming_model(config, tensors)
    save_reference(Path(out), sample, original(torch.tensor([sample])).logits[0].numpy())
    inputs = _inputs_by_layer(original.model, linears(config.to_dict()), calibration)
    # Like transformers, leave out a tensor that the config has no place for, such as a stray bias.
    used = {name: tensors[name] for name, _ in original.named_parameters()}
    frequencies = original.model.rotary_emb.inv_freq.numpy()
    weights.write(Path(out), Checkpoint(config.to_dict(), frequencies, used.get, inputs), bits)


def _tensors(folder: Path) -> Iterator[tuple[str, DiskTensor]]:
    for file in (folder / name for name in weight_files([each.name for each in folder.iterdir()])):
        is_pickle = file.suffix == ".bin"
        pickled = torch.load(file, "cpu", weights_only=True, mmap=is_zipfile(file)) if is_pickle else {}
        for name in pickled or safe_open(file, "pt").keys():
            is_bare = name.startswith(("embed_tokens.", "layers.", "norm."))  # saved without its head
            yield "model." * is_bare + name, DiskTensor(file, name, pickled.get(name))


def _streaming_model(config: Any, tensors: dict[str, DiskTensor]) -> Any:
    """transformers' model, with its vectors in memory and its matrices left on disk."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    if missing := [name for name in shapes if name not in tensors or tensors[name].shape != shapes[name]]:
        raise missing_weights("The model", missing, tensors.keys() - shapes.keys())
    vectors = {name: torch.tensor(tensors[name][:]) for name, shape in shapes.items() if len(shape) == 1}
    model.load_state_dict(vectors, strict=False, assign=True)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = partial(_linear, tensors[f"{name}.weight"], module.bias)  # type: ignore[method-assign]
    table = tensors[EMBEDDINGS]
    model.model.embed_tokens.forward = lambda ids: torch.cat([torch.tensor(table[i : i + 1]) for i in ids[0]])[None]
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return model


def _linear(matrix: DiskTensor, bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    out = torch.empty(*x.shape[:-1], matrix.shape[0])  # a list of parts would pin the freed rows in the heap
    for start in range(0, matrix.shape[0], ROWS):
        out[..., start : start + ROWS] = x @ torch.from_numpy(matrix[start : start + ROWS]).T
    return out if bias is None else out + bias


def _inputs_by_layer(decoder: Any, products: dict[str, list[str]], tokens: list[int]) -> Iterator[dict[str, Floats]]:
    """What each layer's products see of a text, and last what the head sees. A layer runs only when it is asked for."""
    calls: list[tuple[torch.Tensor, dict[str, Any]]] = []
    seen: dict[str, Floats] = {}

    def skip(hidden: torch.Tensor, **arguments: Any) -> torch.Tensor:
        calls.append((hidden, arguments))
        return hidden

    for layer in decoder.layers:  # a pass that skips the layers shows what each is given: its mask and positions
        layer.forward = skip
    decoder(torch.tensor([tokens]))
    hidden = calls[0][0]
    for layer, (_, arguments) in zip(decoder.layers, calls, strict=True):
        for name, (module, *_) in products.items():
            layer.get_submodule(module).register_forward_pre_hook(
                lambda _, inputs, name=name: seen.update({name: inputs[0][0].numpy()})
            )
        hidden = type(layer).forward(layer, hidden, **arguments)
        yield dict(seen)
    yield {"head": decoder.norm(hidden)[0].numpy()}
