"""Figures for the docs that `bench` doesn't give, on the default pair: `python -m scripts.figures NAME…`.

DRAFTRACE_PAIR names another pair.
"""

import json
import os
import statistics
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice

import numba
import numpy as np
import psutil

from core import Record, generate, load_pair, race, stream
from core.models import costs
from core.prompts import read_prompts
from core.racing import metrics
from demo.assets import ASSETS
from demo.view.events import LANES
from tests.browser import chromium, ended, new_page, open_app, run
from tests.demo.page.helpers import saved_record
from tests.serving import ROOT, Visitor, program, toy_server
from tests.toy import made_up_record

EXAMPLES = json.loads((ASSETS / "examples.json").read_text("utf-8"))


def context(pair):
    """Time and memory as the prompt grows. The prompt is the start of this project's manual."""
    manual = pair.tokenizer.encode("\n".join(file.read_text("utf-8") for file in sorted(ROOT.glob("docs/*.md"))))
    for length in (100, 1000, 4000):
        prompt = pair.tokenizer.decode(manual[: length - 45]) + "\n\nExplain the text above in simple words."
        record = race(pair, prompt, max_new_tokens=48)
        plain = record.autoregressive
        print(
            f"{record.prompt_tokens} tokens: first token {metrics.first_token_seconds(plain):.1f} s, plain pass "
            f"{metrics.pass_seconds([plain]) * 1000:.0f} ms, decode speed-up {record.decode_speedup:.2f} over "
            f"{len(plain.token_ids)} tokens, identical {record.identical}, KV cache of a lane "
            f"{metrics.cache_bytes(plain, pair.target.cache_bytes_per_token, 0) / 1e6:.0f} MB, process "
            f"{psutil.Process().memory_info().rss / 1e9:.1f} GB"
        )


def conversation(pair):
    """Three turns about a page of this manual. Each follow-up is raced with the earlier turns kept, and afresh."""
    manual = pair.tokenizer.encode((ROOT / "docs/architecture.md").read_text("utf-8"))
    chat = []
    for question in (f"{pair.tokenizer.decode(manual[:720])}\n\nSummarize this.", "What is a round?", "Say it simply."):
        chat.append({"role": "user", "content": question})
        warm = race(pair, chat, max_new_tokens=48)
        fresh = race(pair, chat, max_new_tokens=48, owner=None) if len(chat) > 1 else warm
        first = [metrics.first_token_seconds(record.speculative) for record in (warm, fresh)]
        print(
            f"{warm.prompt_tokens} tokens, {warm.speculative.reused} reused: first token {first[0]:.2f} s against "
            f"{first[1]:.2f} s afresh, decode speed-up {warm.decode_speedup:.2f}, identical {warm.identical}, "
            f"the same as afresh {warm.speculative.token_ids == fresh.speculative.token_ids}"
        )
        chat.append({"role": "assistant", "content": warm.speculative.text})


def draft_pass(pair):
    """Against the time that two threads take only to add up the same weights, interleaved."""
    halves = [np.array_split(linear.tiles.reshape(-1).view(np.int64), 2) for linear in pair.draft._weights[:5]]
    add_up, seconds = numba.njit(lambda part: part.sum(), nogil=True), defaultdict(list)
    with ThreadPoolExecutor(2) as threads, closing(pair.draft.open(128)) as sequence:
        costs._seconds(sequence, 0, costs.SHORT, is_prompt=True)
        for _ in range(100):
            began = time.perf_counter()
            list(threads.map(lambda half: [add_up(each[half]) for each in halves], range(2)))
            seconds["reading"].append(time.perf_counter() - began)
            for rows in (1, 2, 4, 8):
                seconds[f"{rows} rows"].append(costs._seconds(sequence, costs.SHORT, rows))
    print(f"{sum(part.nbytes for each in halves for part in each) / np.median(seconds['reading']) / 1e9:.1f} GB/s")
    for name, taken in seconds.items():
        print(f"{name}: {1000 * np.median(taken):.1f} ms, {np.median(np.divide(taken, seconds['reading'])):.2f}")


def prefix(pair):
    """A second question under a system message of 400 tokens, with the prefix cache and without."""
    system = pair.tokenizer.decode(pair.tokenizer.encode((ROOT / "docs/usage.md").read_text("utf-8"))[:400])
    generate(pair, "What is this about?", system=system, max_new_tokens=1)
    for question in ("Which commands are there?", "What does prepare do?", "How do I stop a race?"):
        waits = []
        for owner in (None, ""):
            began = time.perf_counter()
            usage = generate(pair, question, system=system, max_new_tokens=1, owner=owner).usage
            waits.append(time.perf_counter() - began)
        print(f"{usage}: first token {waits[1]:.2f} s against {waits[0]:.2f} s, {waits[0] / waits[1]:.1f} times sooner")


def callers(pair):
    """The built-in prompts by fours: from four threads at once, and one after another."""
    prompts, seconds, tokens = [each.text for each in read_prompts(ASSETS / "prompts.jsonl")], Counter(), 0
    for start in range(0, 8, 4):
        answers = []
        for threads in (1, 4) if start % 8 else (4, 1):
            began = time.perf_counter()
            with ThreadPoolExecutor(threads) as pool:
                answers.append(list(pool.map(partial(generate, pair, owner=None), prompts[start : start + 4])))
            seconds[threads] += time.perf_counter() - began
        tokens += sum(len(answer.token_ids) for answer in answers[0])
        print(f"identical: {answers[0] == answers[1]}", dict(seconds))
    print(
        f"{tokens / seconds[4]:.1f} a second at once, {tokens / seconds[1]:.1f} in turn: {seconds[1] / seconds[4]:.2f}"
    )


def churn(pair):
    """1,000 short requests from eight threads and many owners. Every third is dropped after its first piece."""

    def ask(number):
        pieces = stream(pair, f"Count from {number}.", owner=str(number % 200), max_new_tokens=3)
        list(islice(pieces, None if number % 3 else 1))

    with ThreadPoolExecutor(8) as pool:
        for start in range(0, 1000, 100):
            list(pool.map(ask, range(start, start + 100)))
            held = len(pair.target.pool.tables)
            print(f"{start + 100}: {psutil.Process().memory_info().rss / 1e6:.0f} MB, {held} open", flush=True)


def browser():
    """How much Chromium slows the lanes from the same cores, against races that nobody draws. They alternate."""
    races = {"browser": [], "no browser": []}

    def drawn(prompt):
        run(page, prompt)
        page.wait_for_selector(".dr-player[data-state=racing] .dr-badge[data-kind=Live]")
        ended(page)
        races["browser"].append(saved_record(page))

    def undrawn(prompt):
        events = list(visitor.start(prompt, max_new_tokens=48))
        record = events[-1]["record"]
        for lane in LANES:
            record[lane]["steps"] = [event["step"] for event in events if event.get("lane") == lane]
        races["no browser"].append(Record.model_validate(record))

    with program() as (_, url), chromium() as running:
        visitor = Visitor(url).wait_for_models()
        page = open_app(new_page(running, []), f"{url}&max_new_tokens=48")
        visitor.race(EXAMPLES["Math"], max_new_tokens=16)  # the first race runs cold
        for place, name in enumerate(("Code", "Math", "Chat", "Edit a passage")):
            for way in (drawn, undrawn) if place % 2 else (undrawn, drawn):
                way(EXAMPLES[name])
    for lane in LANES:
        seen, unseen = (metrics.decode_rate(getattr(record, lane) for record in records) for records in races.values())
        print(
            f"{lane}: {seen:.1f} tokens a second with the browser, {unseen:.1f} without: {1 - seen / unseen:.0%} less"
        )
    for name, records in races.items():
        gain = metrics.decode_speedup([record.lanes for record in records])
        print(f"{name}: decode speed-up {gain:.2f}")


def smoothness():
    """The time from one update of the clock to the next, early and late in a 1,000-token race."""
    with toy_server(pairs={}, recording=made_up_record(30, 29, rounds=333)) as server, chromium() as running:
        page = open_app(new_page(running, []), server.url, "replay")
        updates = page.evaluate((ROOT / "scripts/frames.js").read_text())
    gaps = np.diff(updates)
    for name, part in (("first", gaps[len(gaps) // 20 : len(gaps) // 4]), ("last", gaps[-len(gaps) // 4 : -2])):
        print(f"{name} quarter: median {statistics.median(part):.0f} ms, p95 {np.percentile(part, 95):.0f} ms")


if __name__ == "__main__":
    loaded = None
    for figure in (globals()[name] for name in sys.argv[1:]):
        if figure in (context, conversation, draft_pass, prefix, callers, churn):
            figure(loaded := loaded or load_pair(os.environ.get("DRAFTRACE_PAIR")))
        else:
            figure()
