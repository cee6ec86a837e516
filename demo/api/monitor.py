"""What an operator sees: a log line for each request, and Prometheus metrics. Neither ever holds a client's text."""

import logging
import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from demo.api.exchange import Exchange

COUNTS = {
    "prompt_tokens": "Tokens of prompts.",
    "cached_tokens": "Tokens of prompts that came from the prefix cache.",
    "completion_tokens": "Generated tokens.",
    "passes": "Passes of the target that gave a request tokens.",
    "draft_tokens": "Guesses that the target verified.",
    "accepted_draft_tokens": "Guesses that the target accepted. Over draft_tokens, this is the acceptance rate.",
}
SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 400)
log = logging.getLogger(__name__)


class Monitor:
    def __init__(self) -> None:
        self.open: set[Exchange] = set()
        self.registry = ours = CollectorRegistry()
        ProcessCollector(registry=ours)
        Gauge("draftrace_requests_in_flight", "Running or waiting.", registry=ours).set_function(self.in_flight)
        self._requests = Counter("draftrace_requests", "Requests that have ended.", ["route", "status"], registry=ours)
        self._counts = {name: Counter(f"draftrace_{name}", meaning, registry=ours) for name, meaning in COUNTS.items()}
        self._first_token = Histogram("draftrace_first_token_seconds", "From arrival.", buckets=SECONDS, registry=ours)
        self._duration = Histogram("draftrace_request_seconds", "Of whole answers.", buckets=SECONDS, registry=ours)

    def in_flight(self) -> int:
        return sum(exchange.choices for exchange in self.open)

    def record(self, route: str, exchange: Exchange) -> None:
        seconds = time.perf_counter() - exchange.began
        self._requests.labels(route, exchange.status).inc()
        line = f"{route} {exchange.status} seconds={seconds:.2f}"
        if exchange.first_token:
            counts = {name: sum(getattr(stream.usage, name) for stream in exchange.streams) for name in COUNTS}
            for name, count in counts.items():
                self._counts[name].inc(count)
                line += f" {name}={count}"
            self._first_token.observe(waited := exchange.first_token - exchange.began)
            self._duration.observe(seconds)
            line += f" first_token_seconds={waited:.2f} tokens_per_second={counts['completion_tokens'] / seconds:.1f}"
        log.info(line)
