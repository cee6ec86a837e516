"""KL divergence from 16-bit logits, for llama.cpp's quantized files and for our fused weights, on the same tokens.

    python -m scripts.divergence PROMPTS --llama-perplexity PROGRAM --f16 F16.gguf --gguf Q4_K_M.gguf Q8_0.gguf

llama.cpp cuts the prompts' text into chunks of 512 tokens, and stores the 16-bit model's log probabilities for the
second half of each. That file (--base) is the reference for everyone, and is made only if it is missing.
"""

import argparse
import re
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from core import load_pair
from core.backends.base import Feed
from core.backends.selfcheck import log_softmax
from core.prompts import read_prompts

CONTEXT = 512
LEAST_LOG_PROBABILITY = -16  # llama.cpp stores no less, and leaves such tokens out of its sum


def llama_perplexity(program, model, base, *flags):
    command = [program, "-m", model, "-c", CONTEXT, "-b", CONTEXT, "--kl-divergence-base", base, *flags]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(done.stderr[-2000:])
    return done.stdout + done.stderr


def read_base(file):
    """Each chunk's tokens, and the log probabilities of its second half."""
    context, vocabulary, chunks = map(int, np.fromfile(file, np.int32, 3, offset=len(b"_logits_")))
    texts = np.fromfile(file, np.int32, context * chunks, offset=20).reshape(chunks, context)
    stored = np.memmap(file, np.uint16, "r", 20 + texts.nbytes).reshape(chunks, -1, 4 + vocabulary + vocabulary % 2)
    for text, rows in zip(texts, stored, strict=True):
        scale, offset = np.array(rows[:, :4]).view(np.float32).T
        yield text.tolist(), rows[:, 4 : 4 + vocabulary] * scale[:, None] + offset[:, None]


def ours(model, base, bos):
    divergences, same = [], []
    for text, reference in read_base(base):
        with closing(model.open(len(text))) as sequence:
            (logits,) = model.forward([Feed(sequence, bos + text[len(bos) : -1], len(reference), is_prompt=True)])
        terms = np.exp(reference) * (reference - log_softmax(logits))
        divergences += list(terms.sum(axis=1, where=reference > LEAST_LOG_PROBABILITY))
        same += list(logits.argmax(axis=1) == reference.argmax(axis=1))
    return np.mean(divergences), np.std(divergences) / len(same) ** 0.5, 100 * np.mean(same)


def report(name, divergence, error, same):
    print(f"{name}: KL {divergence:.4f} ± {error:.4f}, same top token {same:.1f}%", flush=True)


def main():
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--llama-perplexity", default="llama-perplexity")
    parser.add_argument("--f16", type=Path, required=True)
    parser.add_argument("--gguf", type=Path, nargs="*", default=[])
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--precision", nargs="*", default=["int4", "int8"])
    parser.add_argument("--chunks", type=int, default=6)
    parser.add_argument("--base", type=Path, help="by default beside the 16-bit file")
    given = parser.parse_args()
    base = given.base or given.f16.with_suffix(f".{given.prompts.stem}-{given.chunks}.kl")
    if not base.exists():
        with tempfile.TemporaryDirectory(dir=base.parent) as folder:
            text, partial = Path(folder, "text"), Path(folder, "base")
            text.write_text("\n\n".join(prompt.text for prompt in read_prompts(given.prompts)), encoding="utf-8")
            llama_perplexity(given.llama_perplexity, given.f16, partial, "-f", text, "--chunks", given.chunks)
            partial.rename(base)

    tokenizer = AutoTokenizer.from_pretrained(given.target)
    bos = tokenizer("")["input_ids"][:1]  # where there is one, llama.cpp puts it in each chunk's first place
    for precision in given.precision:
        pair = load_pair(target=given.target, draft="none", precision=precision, kernels="fused")
        report(f"Draftrace {precision}, {pair.setup.target.kernels} kernels", *ours(pair.target, base, bos))
    for file in given.gguf:
        said = llama_perplexity(given.llama_perplexity, file, base, "--kl-divergence")
        figures = re.search(r"Mean\s+KLD:\s+(\S+) ±\s+(\S+).*Same top p:\s+(\S+)", said, re.DOTALL)
        report(f"llama.cpp {file.name}", *map(float, figures.groups()))


if __name__ == "__main__":
    main()
