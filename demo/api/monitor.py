"""What an operator sees: a log line for each request, and Prometheus metrics. Neither ever holds a client's text."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

import prometheus_client as prometheus
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from core.engine.generate import Stream

CLIENT_LEFT = 499  # nginx's status for it
POLLED = ("/health", "/metrics")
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


@dataclass
class Exchange:
    """What is known of a request so far. Its route finds this in `scope["exchange"]`."""

    began: float = field(default_factory=time.perf_counter)
    first_token: float | None = None
    status: int = 0
    streams: list[Stream] = field(default_factory=list)


class Metrics:
    def __init__(self, in_flight: Callable[[], int]) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        prometheus.Gauge("draftrace_requests_in_flight", "Running or waiting.", registry=registry).set_function(
            in_flight
        )
        self._requests = prometheus.Counter("draftrace_requests", "Answered.", ["route", "status"], registry=registry)
        self._counts = {
            name: prometheus.Counter(f"draftrace_{name}", meaning, registry=registry)
            for name, meaning in COUNTS.items()
        }
        self._first_token, self._duration = (
            prometheus.Histogram(f"draftrace_{name}_seconds", meaning, buckets=SECONDS, registry=registry)
            for name, meaning in (("time_to_first_token", "With the wait."), ("request_duration", "Of answers."))
        )

    def record(self, route: str, exchange: Exchange) -> None:
        ended, counts = time.perf_counter(), Counter[str]()
        self._requests.labels(route, exchange.status).inc()
        line = f"{route} {exchange.status} seconds={ended - exchange.began:.2f}"
        if exchange.first_token:
            for stream in exchange.streams:
                counts.update(asdict(stream.usage))
            for name, counter in self._counts.items():
                counter.inc(counts[name])
                line += f" {name}={counts[name]}"
            self._first_token.observe(waited := exchange.first_token - exchange.began)
            self._duration.observe(ended - exchange.began)
            speed = counts["completion_tokens"] / (ended - exchange.began)
            line += f" first_token_seconds={waited:.2f} tokens_per_second={speed:.1f}"
        log.info(line)


class Monitor:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["exchange"] = exchange = Exchange()
        is_sent = False

        async def receiving() -> Message:
            message = await receive()
            if message["type"] == "http.disconnect" and not is_sent:
                exchange.status = CLIENT_LEFT
            return message

        async def sending(message: Message) -> None:
            nonlocal is_sent
            exchange.status = exchange.status or message.get("status", 0)
            is_sent = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receiving, sending)
        finally:
            # A URL may hold a prompt, so only the route's own pattern is shown.
            route = getattr(scope.get("route"), "path", "-")
            if route not in POLLED:
                self._metrics.record(route, exchange)
