"""Tiny exact models. Their logits are a function of what their cache holds, so a stale cache shows."""

import time
import zlib
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import tokenizers

from core import Record, Settings
from core.backends.base import LanguageModel, usual_pool
from core.backends.blocks import BLOCK, BlockPool
from core.decoding.answer import Answer
from core.engine.batch import Batch
from core.engine.engine import engine_of
from core.engine.request import Request
from core.models.pair import EncodedPrompt, Pair
from core.models.setup import ModelInfo, Setup
from core.models.tokenizer import Tokenizer
from core.racing.steps import Guess, Lane, Step, Token

EOS, OTHER_EOS, VOCABULARY = 256, 257, 258


def byte_tokenizer():
    """A token is a byte, and its id that byte's value."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<eos>", "<end>"])
    return backend


TOKENIZER = Tokenizer(SimpleNamespace(backend_tokenizer=byte_tokenizer(), chat_template=None))


class ToyModel(LanguageModel):
    """Its KV cache holds the tokens themselves, in the blocks that the pool hands out."""

    can_branch, prefill_unit = True, 1

    def __init__(self, logits_after, vocabulary=VOCABULARY, max_context=4096, pool=None, seconds=0.0):
        self.logits_after, self.vocabulary, self.max_context = logits_after, vocabulary, max_context
        self.pool = usual_pool(max_context) if pool is None else BlockPool(pool, max_context)
        self.cache_bytes_per_token, self.seconds = 1000, seconds
        self.blocks, self.passes, self.widths = defaultdict(lambda: [0] * BLOCK), [], []

    @property
    def caches(self):
        return self.pool.tables

    def open(self, capacity, exact=True, reserved=None):
        assert capacity <= self.max_context
        return super().open(capacity, exact, reserved)

    def commit_branch(self, sequence, slots, position):
        held = self._held(sequence)
        self._write(sequence, position, [held[slot] for slot in slots])

    def _held(self, sequence):
        return [token for block in self.pool.blocks(sequence, sequence.length) for token in self.blocks[block]]

    def _write(self, sequence, start, tokens):
        table = self.pool.blocks(sequence, start + len(tokens))
        assert start >= BLOCK * len(self.pool.tables[sequence].keys), "a cached block is never written to"
        for slot, token in enumerate(tokens, start):
            self.blocks[table[slot // BLOCK]][slot % BLOCK] = token

    def forward(self, feeds):
        if self.seconds:
            time.sleep(self.seconds)
        self.passes.append([len(feed.tokens) for feed in feeds])
        self.widths += [feed.width for feed in feeds if feed.width]
        return [self._rows(feed) for feed in feeds]

    def _rows(self, feed):
        sequence = feed.sequence
        assert feed.tokens and max(feed.tokens) < self.vocabulary
        self._write(sequence, sequence.length, feed.tokens)
        branches = [sequence.branch(slot) for slot in sequence.extend(feed)[-feed.logits_to_keep :]]
        held = self._held(sequence)
        texts = [held[:on_trunk] + [held[slot] for slot in branch] for on_trunk, branch in branches]
        assert max(map(len, texts)) <= sequence.capacity and (self.can_branch or not sequence.parents)
        return np.array([self.logits_after(text) for text in texts], np.float32)


def random_logits(seed, vocabulary, memory=3, spread=1.5, letters=False):
    """Logits that depend on the last few tokens, and on nothing else."""

    @lru_cache(1024)
    def logits_of(checksum):
        logits = np.random.default_rng([seed, checksum]).normal(0, spread, vocabulary)
        if letters:
            logits[[*b" aeinost"]] += 30
        return logits

    return lambda text: logits_of(zlib.crc32(repr(text[-memory:]).encode())).copy()


def blend(first, second, share):
    return lambda text: first(text) + share * second(text)


def reciting(script, start, vocabulary=VOCABULARY):
    """Logits that spell out `script` after a prompt of `start` tokens, and then stop."""

    def logits_after(text):
        logits = np.zeros(vocabulary)
        logits[[*script, EOS][min(max(len(text) - start, 0), len(script))]] = 20
        return logits

    return logits_after


def info(name):
    sizes = {"parameters": 1, "weights_bytes": 1, "max_context": 4096, "cache_bytes_per_token": 1000}
    return ModelInfo(name=name, precision="fp32", kernels="standard", **sizes)


SETUP = Setup(
    target=info("toy-target"),
    draft=info("toy-draft"),
    device="CPU",
    processor="toy",
    system="toy",
    threads=1,
    openvino="none",
    bit_identical=True,
)


def toy_pair(target, draft, stop_tokens=(EOS,)):
    return Pair(target, draft, TOKENIZER, frozenset(stop_tokens), SETUP)


def wordy_pair(report=None, seconds=0.0, load_seconds=0.0, **options):
    """A target that writes letters without end, and a draft that is often right. Also serves as a loader."""
    time.sleep(load_seconds)
    logits = random_logits(1, VOCABULARY, letters=True)
    draft = blend(logits, random_logits(2, VOCABULARY), 0.35)
    return toy_pair(ToyModel(logits, seconds=seconds, **options), ToyModel(draft, seconds=seconds / 12, **options))


def chat_template(chat, **_):
    return "".join(f"{turn['role']}:{turn['content']}\n" for turn in chat) + "assistant:"


CHAT = Tokenizer(
    SimpleNamespace(backend_tokenizer=byte_tokenizer(), chat_template="…", apply_chat_template=chat_template)
)


def long_memory(**options):
    """Every token of the cache sways the logits, so that a wrong one shows."""
    logits = random_logits(1, 258, memory=10_000, letters=True)
    pair = toy_pair(ToyModel(logits, **options), ToyModel(blend(logits, random_logits(2, 258), 0.3), **options))
    return replace(pair, tokenizer=CHAT)


def serve(*requests):
    """Run them together to their ends."""
    batch = Batch(len(requests))
    batch.waiting += requests
    while len(batch):
        engine_of(requests[0].pair).step(batch)
    for request in requests:
        if request.error:
            raise request.error


def answer_to(pair, prompt, settings, owner=None):
    return Answer(pair, pair.encode_prompt(prompt, settings), settings, owner)


def decode(pair, prompt, speculative=True, **settings):
    """Run a decoder with no lane around it. Returns the answer and the steps' outputs."""
    answer, outputs = Answer(pair, EncodedPrompt(prompt), Settings(**settings)), []
    serve(Request(pair, answer, answer.settings.drafter if speculative else "none", lambda out, _: outputs.append(out)))
    return answer, outputs


def assert_no_block_is_held(pair):
    for pool in (model.pool for model in (pair.target, pair.draft) if model):
        assert not (pool.tables or pool.cached or pool.idle)
        assert len(set(pool.free)) == len(pool.free) >= pool.size and sorted(pool.free)[-1] == pool.end - 1
        assert max(pool.free) - min(pool.free) + 1 == len(pool.free)


def made_up_record(plain_seconds=4.0, speculative_seconds=2.0, rounds=10, prompt="Count", word="word "):
    """Both lanes write 1 + 3 × rounds tokens. Each speculative round keeps two guesses of three."""

    def token(origin):
        return Token(id=7, text=word, origin=origin)

    first = Step(kind="prefill", clock=0.2, target_seconds=0.2, tokens=[token("target")], target_cache=5)
    each = (plain_seconds - 0.2) / (3 * rounds)
    plain = [
        Step(kind="round", clock=0.2 + n * each, target_seconds=each, tokens=[token("target")], target_cache=5 + n)
        for n in range(1, 3 * rounds + 1)
    ]
    each = (speculative_seconds - 0.2) / rounds
    guesses = [
        Guess(id=token, text=text, source="model", parent=parent)
        for token, text, parent in ((7, word, -1), (7, word, 0), (8, "wrong", 1))
    ]
    speculative = [
        Step(
            kind="round",
            clock=0.2 + n * each,
            target_seconds=0.75 * each,
            draft_seconds=0.25 * each,
            guesses=guesses,
            kept=2,
            tokens=[token("model"), token("model"), token("correction")],
            target_cache=5 + 3 * n,
            draft_cache=5 + 3 * n,
            draft_cache_peak=5 + 3 * n,
        )
        for n in range(1, rounds + 1)
    ]
    lanes = {
        name: Lane(contender=contender, text=word * (1 + 3 * rounds), finish_reason="length", steps=[first, *steps])
        for name, contender, steps in (("autoregressive", "plain", plain), ("speculative", "speculative", speculative))
    }
    return Record(
        created="2026-01-01T00:00:00", prompt=prompt, prompt_tokens=5, settings=Settings(), setup=SETUP, **lanes
    )
