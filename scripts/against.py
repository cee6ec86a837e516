"""Decoders against each other, on the default pair: this checkout's, an earlier one's, llama.cpp's and GenAI's.

    git worktree add ../earlier COMMIT
    python -m scripts.against PROMPTS --earlier ../earlier --decoders default,earlier
    python -m scripts.against PROMPTS --llama-cpp BIN --gguf FOLDER --decoders int4,llama,llama-lookup

Each decoder has a process. They are interleaved on each prompt, from a shuffled order, so that drift favours none.
Texts differ between weights, so whole answers are compared at the shorter one's length. Memory is resident memory.
With --busy, the first N prompts are then answered again while another process keeps one core busy.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import psutil

ROOT = Path(__file__).parents[1]
SLICE_SECONDS = 1.0
FUSED, INT4 = {"kernels": "fused"}, {"kernels": "fused", "precision": "int4"}
ALONE, PLAIN = {"draft": "none"}, {"drafter": "none", "exact": False}
DECODERS = {  # the keywords of load_pair, and of stream
    "default": ({}, {}),
    "unpredicted": ({}, {"prediction": ""}),
    "fused": (FUSED, {}),
    "int4": (INT4, {}),
    "plain": (ALONE, PLAIN),
    "plain-fused": (FUSED | ALONE, PLAIN),
    "plain-int4": (INT4 | ALONE, PLAIN),
    "earlier": ({}, {}),
    "earlier-fused": (FUSED, {}),
}
GENAI = {  # OpenVINO GenAI on our INT8 conversion: how it speculates
    "genai": {},
    "genai-draft": {"num_assistant_tokens": 1},
    "genai-draft-3": {"num_assistant_tokens": 3},
    "genai-lookup": {"num_assistant_tokens": 3, "max_ngram_size": 3},
}
REFERENCES = ("plain", "earlier", "llama", "genai")  # by how a name begins; the others are compared with each of these


def serve(name, pair_name):
    """In a child, whose `core` is its checkout's."""
    from core import load_pair, stream

    options, own = DECODERS[name]
    pair = load_pair(pair_name, check_memory=False, **options)
    list(stream(pair, "Count to ten.", owner=None, max_new_tokens=8, **own))  # a warm-up
    print(json.dumps(f"{pair.setup.target.precision} on {pair.setup.target.kernels} kernels"), flush=True)
    for line in sys.stdin:
        if request := json.loads(line):
            pieces = stream(pair, request.pop("prompt"), owner=None, **request | own)
            state = {"text": "", "clock": 0.0, "ended": False}
        until = state["clock"] + SLICE_SECONDS
        while state["clock"] < until and not state["ended"]:
            began, piece = time.perf_counter(), next(pieces, None)
            state["clock"] += time.perf_counter() - began
            if "first" not in state:  # a pass can yield several tokens, and decode speed counts only later ones
                state |= {"first": state["clock"], "at_first": max(1, len(pair.tokenizer.encode(piece or "")))}
            state |= {"text": state["text"] + (piece or ""), "ended": piece is None}
        print(json.dumps(state | {"tokens": pieces.result and len(pieces.result.token_ids)}), flush=True)


def serve_genai(name, pair_name):
    """In a child that loads none of our models. It can't be paused, so each slice of time is a whole answer."""
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    from core import Settings, machine
    from core.bench.peers import Terms
    from core.bench.peers.genai import GenAIModels, GenAIStreamer
    from core.models.spec import PairSpec, choose_models
    from core.models.store.prepare import prepare_pair
    from core.progress import silent

    spec = PairSpec(*choose_models(pair_name, None, None), check_memory=False)
    prepared = prepare_pair(spec, silent)
    setup = SimpleNamespace(device="CPU", threads=machine.usable_threads(), target=spec)
    terms = Terms(spec, setup, Settings(repetition_penalty=1), prepared.target.stop_tokens, memory=0)
    models, tokenizer = GenAIModels(terms, silent), prepared.tokenizer.pretrained
    properties = models.fastest_properties()
    mode = {"prompt_lookup": True} if "lookup" in name else {}
    if "draft" in name:
        mode = {"draft_model": genai.draft_model(models.folders["draft"], "CPU", **properties)}
    pipeline = models.pipeline(properties, scheduler_config=models.scheduler, **mode)

    def generate(request):
        assert "schema" not in request, "GenAI is given no schema here"
        streamer, began = GenAIStreamer(), time.perf_counter()
        turns = [{"role": "user", "content": request["prompt"]}]
        tokens = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        config = models.generation(max_new_tokens=request["max_new_tokens"], **GENAI[name])
        result = pipeline.generate(ov.Tensor(np.array([tokens], np.int64)), config, streamer)
        clocks = [clock - began for clock in streamer.clocks]
        state = {"text": tokenizer.decode(result.tokens[0], skip_special_tokens=True), "tokens": len(clocks)}
        return state | {"first": clocks[0], "at_first": clocks.count(clocks[0]), "clock": clocks[-1], "ended": True}

    generate({"prompt": "Count to ten.", "max_new_tokens": 8})  # a warm-up
    print(json.dumps(terms.notes[-1]), flush=True)
    for line in sys.stdin:
        print(json.dumps(generate(json.loads(line))), flush=True)


class Child:
    """One of Draftrace's decoders, or of GenAI's."""

    def __init__(self, name, given):
        env = {"PYTHONPATH": str(ROOT)}
        if name.startswith("earlier"):
            env = {"PYTHONPATH": str(given.earlier.resolve())}
            env |= {"DRAFTRACE_CACHE": str(given.earlier_cache)} if given.earlier_cache else {}
        command = [sys.executable, "-P", __file__, "--serve", name, given.pair]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, env=os.environ | env, **pipes)
        self.about = json.loads(self.process.stdout.readline() or sys.exit(f"{name} did not load."))

    def advance(self, request):
        """Begin this request, or with None go on, for one slice of time."""
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def close(self):
        self.process.communicate()


def start(stack, given):
    from scripts.llama_cpp import LlamaServer

    decoders = {}
    for name in given.decoders.split(","):
        decoders[name] = stack.enter_context(closing((Child if name in DECODERS | GENAI else LlamaServer)(name, given)))
        print(f"{name}: {decoders[name].about}", flush=True)
    return decoders


def answer(decoders, request):
    """Whichever has had the least time goes next."""
    names, states = random.Random(request["prompt"]).sample(list(decoders), len(decoders)), {}
    while waiting := [name for name in names if not states.get(name, {}).get("ended")]:
        name = min(waiting, key=lambda name: states.get(name, {}).get("clock", 0))
        states[name] = decoders[name].advance(None if name in states else request)
        states[name]["memory"] = psutil.Process(decoders[name].process.pid).memory_info().rss
    print({name: f"{states[name]['tokens']} in {states[name]['clock']:.1f} s" for name in decoders}, file=sys.stderr)
    return {name: states[name] for name in decoders}


def decode_rate(rows, name):
    answers = [row[name] for row in rows]
    tokens = sum(each["tokens"] - each["at_first"] for each in answers)
    return tokens / sum(each["clock"] - each["first"] for each in answers)


def seconds_for(state, tokens):
    share = (tokens - state["at_first"]) / max(1, state["tokens"] - state["at_first"])
    return state["first"] + max(0, share) * (state["clock"] - state["first"])


def compare(rows, name, other):
    from core.racing import noise

    def whole_answers(some):
        lengths = [(row, min(row[name]["tokens"], row[other]["tokens"])) for row in some]
        theirs, ours = (sum(seconds_for(row[each], tokens) for row, tokens in lengths) for each in (other, name))
        return theirs / ours

    figures = {
        "decode": lambda some: decode_rate(some, name) / decode_rate(some, other),
        "whole answers": whole_answers,
        "prefill": lambda some: sum(row[other]["first"] for row in some) / sum(row[name]["first"] for row in some),
    }
    said = []
    for what, figure in figures.items():
        spread, ratio = noise.jackknife(rows, figure, [row[other]["clock"] for row in rows]), figure(rows)
        said.append(f"{what} {ratio:.2f}" + (f" ({ratio / spread:.2f}–{ratio * spread:.2f})" if spread else ""))
    same = sum(row[name]["text"] == row[other]["text"] for row in rows)
    return f"{name} over {other}: {', '.join(said)}; the same text on {same}"


def report(group, rows):
    names = list(rows[0])
    print(f"\n{group}, {len(rows)} prompts")
    for name in names:
        first, whole, tokens = (sum(row[name][key] for row in rows) / len(rows) for key in ("first", "clock", "tokens"))
        print(
            f"  {name}: {decode_rate(rows, name):.1f} tokens a second, first token {first:.2f} s, {tokens:.0f} tokens "
            f"in {whole:.1f} s, memory {max(row[name]['memory'] for row in rows) / 1e9:.1f} GB"
        )
    references = [name for name in names if name.startswith(REFERENCES)]
    for name in (name for name in names if name not in references):
        print(*(f"  {compare(rows, name, other)}" for other in references), sep="\n", flush=True)


def options(about, decoders, tokens):
    from scripts.llama_cpp import MODES

    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--decoders", default=decoders, help=f"some of {', '.join([*DECODERS, *GENAI, *MODES])}")
    parser.add_argument("--pair", default="default")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-new-tokens", type=int, default=tokens)
    parser.add_argument("--earlier", type=Path, help="an earlier checkout")
    parser.add_argument("--earlier-cache", type=Path, help="a cache of its own for it")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama-server")
    parser.add_argument("--gguf", type=Path, help="the folder that scripts.llama_cpp filled")
    return parser


def main():
    from core.prompts import read_prompts

    parser = options(__doc__, "default,earlier", tokens=128)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--busy", type=int, default=0)
    given, groups = parser.parse_args(), defaultdict(list)
    prompts = read_prompts(given.prompts)[: given.limit]
    with ExitStack() as stack:
        decoders = start(stack, given)
        for place, prompt in enumerate(prompts + prompts[: given.busy]):
            if place == len(prompts):
                stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
            request = {"prompt": prompt.text, "prediction": prompt.prediction, "max_new_tokens": given.max_new_tokens}
            row = answer(decoders, request)
            for group in (prompt.group, "~overall") if place < len(prompts) else ["~with a busy core"]:
                groups[group].append(row)
    for group, rows in sorted(groups.items()):
        if len(rows) > 1 or group.startswith("~"):
            report(group.strip("~"), rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        (serve_genai if sys.argv[2] in GENAI else serve)(*sys.argv[2:])
    else:
        main()
