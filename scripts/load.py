"""A crowd on loopback: `python -m scripts.load [--pair NAME]`. It prints figures, and exits 1 on a miss."""

import argparse
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path

import psutil

from scripts.full_room import full_room
from tests.models import write_tiny_llama
from tests.serving import SECRET, Visitor, program, public, wait_until

PROMPT = "Write a Python function that checks whether a number is prime, with a docstring."


def answer(url, prompt):
    with Visitor(url) as visitor:
        last = visitor.race(prompt, max_new_tokens=200)
    return last["record"]["speculative"]["text"] if last["type"] == "end" else last["message"]


def all_at_once(url):
    prompts = [f"Visitor {number}" for number in range(30)]
    alone = [answer(url, prompt) for prompt in prompts]
    with ThreadPoolExecutor(len(prompts)) as pool:
        together = list(pool.map(lambda prompt: answer(url, prompt), prompts))
    results = Counter(
        "right" if got == wanted else "queue full" if "queue is full" in got else "WRONG"
        for got, wanted in zip(together, alone, strict=True)
    )
    print(f"30 visitors at once, with {len(set(alone))} different answers: {dict(results)}")
    return not results["WRONG"] and results["right"] > 1


def footprint(process):
    time.sleep(12)  # idle pool threads end after ten seconds
    processes = [process, *process.children()]
    return sum(each.memory_info().rss for each in processes), sum(each.num_threads() for each in processes)


def churn(url, process):
    def one(seed):
        chance = random.Random(seed)
        with Visitor(url) as visitor, closing(visitor.start(f"Race {seed}", max_new_tokens=150)) as events:
            ending = chance.choice(["finish", "stop", "disconnect"])
            list(islice(events, chance.randint(1, 40)))
            if ending == "stop":
                visitor.stop()
            if ending == "disconnect":
                visitor.leave()
            else:
                list(events)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(one, range(-20, 0)))
        memory, threads = footprint(process)
        list(pool.map(one, range(200)))
    later_memory, later_threads = footprint(process)
    alive = len(answer(url, "Still there?")) == 200
    growth = later_memory / memory - 1
    print(f"200 races: memory {growth:+.1%}, threads {threads} to {later_threads}, engine answers: {alive}")
    return alive and growth < 0.05 and later_threads <= threads


def watch(url, count, received):
    def one(_):
        with Visitor(url) as visitor:
            for event in visitor.events("watch/events"):
                if event["type"] == "end":
                    with received.get_lock():
                        received.value += 1

    with ThreadPoolExecutor(count) as pool:
        pool.map(one, range(count))


def cpu_seconds(*processes):
    return sum(sum(each.cpu_times()[:2]) for each in processes)


def watchers(url, process):
    """Races with and without 50 watchers, interleaved.

    The check is of the server's CPU time, as a share of the lanes'. Wall time also holds whatever else the machine
    is doing, these watchers included, so it is only printed.
    """
    presenter, ratios, shares = Visitor(url, SECRET).wait_for_models(), [], []

    def race():
        """The lanes' seconds, and the server's CPU time for each second of theirs."""
        began = cpu_seconds(process), cpu_seconds(*process.children(True))
        events = [event for event in presenter.start(PROMPT, max_new_tokens=48) if event["type"] == "step"]
        seconds = sum({event["lane"]: event["step"]["clock"] for event in events}.values())
        return seconds, (cpu_seconds(process) - began[0]) / (cpu_seconds(*process.children(True)) - began[1])

    for _ in range(5):
        alone = race()
        received = multiprocessing.Value("i", 0)
        crowd = multiprocessing.Process(target=watch, args=(url, 50, received))
        crowd.start()
        wait_until(lambda received=received: received.value == 50)  # all have caught up with the last race
        watched = race()
        ratios.append(watched[0] / alone[0])
        shares.append(watched[1] - alone[1])
        wait_until(lambda received=received: received.value == 100)
        crowd.kill()
        crowd.join()
    share, slowdown = statistics.median(shares), statistics.median(ratios) - 1
    print(f"50 watchers cost the server {share:+.1%} of the lanes' CPU time")
    print(f"  The lanes' clocks move by {slowdown:+.1%} (median of {[round(ratio, 3) for ratio in ratios]})")
    return share < 0.15


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pair", default="default", help="for the watchers and the full room")
    parser.add_argument("--only", choices=["visitors", "watchers", "full-room"])
    options, passed = parser.parse_args(), []
    if options.only in (None, "visitors"):
        with tempfile.TemporaryDirectory() as folder:
            models = [write_tiny_llama(Path(folder) / name, seed, 2) for seed, name in enumerate(["target", "draft"])]
            flags = ["--target", models[0], "--draft", models[1]]
            with program(*flags, env={"DRAFTRACE_CACHE": folder}) as (process, link):
                url = public(link)
                Visitor(url).wait_for_models()
                passed += [all_at_once(url), churn(url, psutil.Process(process.pid))]
    if options.only != "visitors":
        with program("--pair", options.pair) as (process, link):
            url = public(link)
            if options.only != "full-room":
                passed.append(watchers(url, psutil.Process(process.pid)))
            if options.only != "watchers":
                passed.append(full_room(url, SECRET, psutil.Process(process.pid)))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
