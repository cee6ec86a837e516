"""The load script's worst room: visitors upload the largest records, and fill the queue with unread races."""

import json
import multiprocessing
import statistics
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from itertools import count

import httpx
import psutil

from core import Settings
from demo.server.config import Limits
from tests.serving import Visitor, until_event
from tests.toy import made_up_record

UPLOADERS = 12
UNREAD_RACES = 20  # more than the queue holds
PRESSES = 20
PROMPT = "Tell me a long story about a lighthouse."
MOST_SECONDS = 1.0  # that a crowd may add to a press, beyond slowing it threefold as any busy machine does
# Of all the server's processes together. On the quick pair, the largest record takes 0.3 GB while it is opened, and
# the worker process grows by 0.6 GB over its first long races, and then no more.
MOST_GROWTH = 1.5e9
MOST_LATE_GROWTH = 0.15e9  # from the first half of the presses to the second


def largest_records():
    """Two that just fit the upload limit: a valid one, and one of more empty steps than any race makes."""

    def valid(rounds):
        record = made_up_record(rounds, rounds / 2, rounds).model_copy(
            update={"settings": Settings(max_new_tokens=10**6)}
        )
        return record.to_json()

    hollow, limit = json.loads(valid(1)), Limits().upload_bytes
    hollow["speculative"]["steps"] = [{"kind": "prefill", "clock": clock} for clock in range(1, limit // 34)]
    rounds = 5000
    while len(content := valid(rounds)) > limit or len(content) < 0.97 * limit:
        rounds = int(rounds * 0.985 * limit / len(content))
    return content, json.dumps(hollow, separators=(",", ":"))


def upload(url, number, records, answers):
    """Odd visitors leave before their answer."""
    with Visitor(url) as visitor:
        visitor.load("dr-player")
        visitor.timeout = httpx.Timeout(30, read=1 if number % 2 else 300)
        while True:
            try:
                opened = visitor.open_file(records[number % 3 == 0])
                answers.put("opened" if isinstance(opened, dict) else "refused")
            except httpx.TransportError:
                answers.put("left")
                with suppress(httpx.TransportError):
                    visitor.leave()
            time.sleep(1)


def crowd(url, answers):
    records = [record.encode() for record in largest_records()]
    for number in range(UPLOADERS):
        threading.Thread(target=upload, args=(url, number, records, answers), daemon=True).start()
    for number in count():
        with Visitor(url) as visitor:
            visitor.run(PROMPT, max_new_tokens=1024, k=16, temperature=2)
        time.sleep(0.5 if number > UNREAD_RACES else 0)


def run_and_stop(presenter):
    """Seconds from Run until the race has started, and from Stop until its verdict."""
    began = time.monotonic()
    with closing(presenter.start(PROMPT)) as events:
        until_event(events, "start")
        started = time.monotonic() - began
        until_event(events, "step")
        began = time.monotonic()
        presenter.stop()
        until_event(events, "end")
    return started, time.monotonic() - began


def memory(process):
    total = 0
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += each.memory_info().rss
    return total


def full_room(url, secret, process):
    presenter = Visitor(url, secret).wait_for_models()
    answers = multiprocessing.Queue()
    quiet = [run_and_stop(presenter) for _ in range(5)]
    at_rest, peaks, timings, turned_away = memory(process), [], [], 0
    visitors = multiprocessing.Process(target=crowd, args=(url, answers), daemon=True)
    visitors.start()
    statuses = Counter([answers.get()])
    for _ in range(PRESSES):
        peaks.append(max(time.sleep(0.1) or memory(process) for _ in range(20)))
        with Visitor(url) as latecomer, closing(latecomer.start(PROMPT)) as events:
            turned_away += "queue is full" in next(events).get("message", "")
        timings.append(run_and_stop(presenter))
    while not answers.empty():
        statuses[answers.get()] += 1
    visitors.kill()

    print(f"A full room. Uploads were answered {dict(statuses)}, and the queue was full at {turned_away} presses.")
    prompt_answers = True
    for place, name in enumerate(("Run", "Stop")):
        alone, crowded = ([each[place] for each in pairs] for pairs in (quiet, timings))
        prompt_answers &= statistics.median(crowded) < MOST_SECONDS + 3 * statistics.median(alone)
        print(
            f"  {name} answers in {statistics.median(crowded):.2f} s, at worst {max(crowded):.2f} s of {PRESSES} "
            f"presses ({statistics.median(alone):.2f} s in an empty room)"
        )
    early, late = (max(half) - at_rest for half in (peaks[: PRESSES // 2], peaks[PRESSES // 2 :]))
    print(f"  Memory is {at_rest / 1e6:,.0f} MB at rest, and peaks {early / 1e6:+,.0f} MB, then {late / 1e6:+,.0f} MB")
    bounded = max(early, late) < MOST_GROWTH and late - early < MOST_LATE_GROWTH
    return bounded and turned_away and statuses["opened"] and prompt_answers
