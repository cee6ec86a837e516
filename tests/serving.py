"""Servers on loopback, and a visitor to them."""

import html
import json
import os
import re
import socket
import subprocess
import sys
import time
import uuid
from contextlib import closing, contextmanager
from functools import cached_property, partial
from pathlib import Path
from unittest import mock
from urllib.parse import urlencode

import httpx

from tests.toy import wordy_pair

ROOT = Path(__file__).parents[1]
ON_TOYS = (sys.executable, "-m", "tests.serving")  # the real program, which loads the toy pair whatever it is told
SECRET = "s3cret"
JSON = {"content-type": "application/json"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.05)
    return result


def toy_server(seconds=0.01, load_seconds=0.0, pairs=None, **config):
    from demo.launch import Server
    from demo.server.config import Config

    pairs = {"toy": partial(wordy_pair, seconds=seconds, load_seconds=load_seconds)} if pairs is None else pairs
    return Server(Config(pairs, **{"port": free_port(), "presenter_secret": SECRET} | config))


@contextmanager
def program(*arguments, command=(sys.executable, str(ROOT / "app.py")), env=None, cwd=None, stdout=subprocess.DEVNULL):
    """The real program, serving. Yields its process, and the presenter's link that it prints."""
    port = free_port()
    environment = os.environ | {"GRADIO_SERVER_PORT": str(port), "DRAFTRACE_PRESENTER_SECRET": SECRET} | (env or {})
    with subprocess.Popen([*command, *arguments], env=environment, cwd=cwd, stdout=stdout) as process:

        def listening():
            assert process.poll() is None, "the program ended"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(listening)
            yield process, f"http://127.0.0.1:{port}/?presenter={environment['DRAFTRACE_PRESENTER_SECRET']}"
        finally:
            process.terminate()


def public(link):
    """Without the presenter's secret."""
    return link.partition("?")[0]


def presenting(server, **query):
    return f"{server.url}?{urlencode({'presenter': server.config.presenter_secret} | query)}"


class Visitor(httpx.Client):
    """A tab without a browser: it sends the requests that the page would. With the secret, it is the presenter's."""

    def __init__(self, url, secret=None):
        super().__init__(base_url=public(url), timeout=120, trust_env=False, verify=False)
        self.tab = uuid.uuid4().hex
        if secret := secret or httpx.URL(url).params.get("presenter"):
            # By another client, since one that has made a request can't be entered with `with`.
            self.cookies = httpx.get(self.base_url, params={"presenter": secret}, trust_env=False, verify=False).cookies
        self.cookies["draftrace-browser"] = uuid.uuid4().hex

    @cached_property
    def layout(self):
        return self.get("config").raise_for_status().json()

    @cached_property
    def props(self):
        """Each component's, by its number and by its element's id."""
        components = self.layout["components"]
        return {key: each["props"] for each in components for key in (each["id"], each["props"].get("elem_id"))}

    def press(self, element, trigger="click"):
        """Returns the player's update, or the server's refusal."""
        events = [
            event
            for event in self.layout["dependencies"]
            if any(self.props.get(target) is self.props[element] and on == trigger for target, on in event["targets"])
        ]
        return self._fire(next(event for event in events if event["backend_fn"]))

    def load(self, element, **query):
        """What loading the page, with this query, does to an element. Returns its value."""
        events = self.layout["dependencies"]
        loads = [event["id"] for event in events if "load" in dict(event["targets"]).values()]
        for event in events:
            updates = any(self.props[each] is self.props[element] for each in event["outputs"])
            if updates and (event["id"] in loads or event["trigger_after"] in loads):
                self._fire(event, query)
        return self.props[element].get("value")

    def _fire(self, event, query=None):
        inputs = [self.props[each].get("value") for each in event["inputs"]]
        body = {"fn_index": event["id"], "data": inputs, "session_hash": self.tab}
        answer, player = self.post("gradio_api/run/predict", json=body, params=query).json(), {}
        if "data" not in answer:
            return {"problem": answer}
        for each, output in zip(event["outputs"], answer["data"], strict=False):
            update = output if isinstance(output, dict) and output.get("__type__") == "update" else {"value": output}
            self.props[each] |= update
            if self.props[each] is self.props["dr-player"]:
                player = update | update.get("props", {})
        return player

    def header(self):
        return html.unescape(self.load("dr-engine"))

    def is_presenter(self):
        return "Presenter" in self.load("dr-role")

    def wait_for_models(self):
        wait_until(lambda: re.search("data-state=.(?!loading)", self.header()), 600)
        return self

    def events(self, path, **query):
        with self.stream("GET", path, params=query) as response:
            for line in response.raise_for_status().iter_lines():
                yield from json.loads(line.removeprefix("data: ") or "[]")

    def follow(self, job):
        """As feed.js does: a stream that ends in the queue is opened again."""
        had = 0
        while not had:
            with closing(self.events("draftrace/follow", job=job)) as events:
                for event in events:
                    had += event["type"] != "waiting"
                    yield event

    def run(self, prompt="x", **settings):
        """Open a link with these settings, type the prompt, and press Run."""
        self.load("dr-player", **settings)
        self.props["dr-input"]["value"] = prompt
        return self.press("dr-run")

    def start(self, prompt="x", **settings):
        """Run, and the race's events."""
        update = self.run(prompt, **settings)
        if "value" in update:
            yield from self.follow(update["value"]["job"])
        else:
            yield {"type": "error", "message": update["problem"]["message"]}

    def race(self, prompt="x", **settings):
        """The last event: the end, or an error."""
        return list(self.start(prompt, **settings))[-1]

    def stop(self):
        return self.press("dr-stop")

    def open_file(self, content):
        """Returns the job that plays the record, or why there is none."""
        uploaded = self.post("gradio_api/upload", files={"files": ("race.json", content)})
        if uploaded.is_error:
            return uploaded.json()["message"]
        self.props["dr-open"]["value"] = {"path": uploaded.json()[0], "meta": {"_type": "gradio.FileData"}}
        return self.press("dr-open", "upload").get("value") or self.props["dr-outcome"]["value"]

    def call(self, *arguments):
        """Call `/race` with anything, which `gradio_client` wouldn't. Returns the record, or the error's text."""
        race = next(event for event in self.layout["dependencies"] if event["api_name"] == "race")
        body = {"fn_index": race["id"], "data": [*arguments, None, None, None][:4], "session_hash": self.tab}
        joined = self.post("gradio_api/queue/join", content=json.dumps(body), headers=JSON)
        if joined.is_error:
            return joined.json()["message"]
        lines = self.get("gradio_api/queue/data", params={"session_hash": self.tab}).text.split("\n\n")
        messages = [json.loads(line.removeprefix("data: ")) for line in lines if line]
        output = next(message for message in messages if message["msg"] == "process_completed")["output"]
        return output.get("error") or output["data"][0]

    def leave(self):
        """Close the tab. Gradio learns of that when the tab's heartbeat ends."""
        with self.stream("GET", f"gradio_api/heartbeat/{self.tab}") as heartbeat:
            next(heartbeat.iter_lines())
        self.tab = uuid.uuid4().hex


def until_event(events, kind):
    return next(event for event in events if event["type"] == kind)


def load_toys(*_):
    return wordy_pair(seconds=0.01)


if __name__ == "__main__":
    from demo.cli.main import main

    with mock.patch("demo.cli.serve.load_for", load_toys):
        main()
