"""Runs the real `baton serve` for tests, and talks to it as clients do."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parent.parent
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# Token ids in SmolLM2's vocabulary.
VOCABULARY, EOS, CAT, DOG, THE = 49152, 2, 2644, 2767, 260


def user(text="Hi"):
    return [{"role": "user", "content": text}]


def until(condition, seconds=90):
    """The condition's first true value. The limit is there to end a hang, not to time anything."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.03)
    return value


def alive(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_alive, processes))


def events(lines):
    """The JSON of a stream's events, with `[DONE]` as None."""
    for line in lines:
        if line.startswith("data: "):
            yield None if line == "data: [DONE]" else json.loads(line[6:])


def text_of(choice):
    if "text" in choice:
        return choice["text"]
    return (choice.get("message") or choice["delta"]).get("content") or ""


class Client:
    """Requests go to one model, and are greedy unless they say otherwise."""

    def __init__(self, http, model):
        self.http, self.model = http, model

    def request(self, body):
        path = CHAT if "messages" in body else COMPLETIONS
        return path, {"model": self.model, "temperature": 0} | body

    def post(self, **body):
        path, body = self.request(body)
        return self.http.post(path, json=body)

    def ok(self, **body):
        reply = self.post(**body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def choice(self, **body):
        return self.ok(**body)["choices"][0]

    def text(self, **body):
        return text_of(self.choice(**body))

    def refused(self, **body):
        reply = self.post(**body)
        assert reply.status_code == 400, reply.text[:300]
        return reply.json()["error"]

    def open(self, **body):
        path, body = self.request(body | {"stream": True})
        return self.http.stream("POST", path, json=body)

    def chunks(self, **body):
        with self.open(**body) as reply:
            assert reply.status_code == 200, reply.read()
            *chunks, done = events(reply.iter_lines())
        assert done is None and None not in chunks
        return chunks


class Server:
    """`with Server(model=..., key=value) as server`: the keys are those of the YAML file."""

    def __init__(self, *, command=None, cwd=ROOT, env=None, verify=True, **settings):
        self._folder = tempfile.TemporaryDirectory()
        self.folder, self._verify = Path(self._folder.name), verify
        self.settings = {"port": 0} | settings
        self.save()
        command = command or [sys.executable, "-m", "baton"]
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [*command, "serve", "--config", self.folder / "config.yaml"],
                stdout=log,
                stderr=log,
                cwd=cwd,
                env=os.environ | {"BATON_TEST_FOLDER": str(self.folder)} | (env or {}),
            )

    def save(self, **changes):
        self.settings |= changes
        plain = json.loads(json.dumps(self.settings, default=str))
        (self.folder / "config.yaml").write_text(yaml.safe_dump(plain))

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def __enter__(self):
        def ready():
            assert self.process.poll() is None, self.log
            return re.search(r"ready at (\S+)", self.log)

        try:
            self.url = until(ready, 300)[1]
        except BaseException:
            self.__exit__()
            raise
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.Client(
            base_url=self.url, timeout=180, trust_env=False, limits=limits, verify=self._verify
        )
        return self

    def __exit__(self, *failure):
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
            if any(failure):
                print(self.log[-6000:])
            self._folder.cleanup()

    def client(self, model=None):
        return Client(self.http, model)

    def members(self, kind="workers", **match):
        members = self.http.get("/status").json()[kind]
        return [member for member in members if match.items() <= member.items()]

    def wait_ready(self):
        def all_ready():
            members = self.members() + self.members("postprocess")
            return all(member["state"] == "ready" for member in members)

        until(all_ready)

    def wait_idle(self):
        """Until no request, sequence or block is held anywhere."""

        def idle():
            members = self.members() + self.members("postprocess")
            held = (m.get(key) for m in members for key in ("running", "waiting", "used_blocks"))
            return not any(held) and not self.metric("baton:requests_in_flight")

        until(idle, 30)

    def samples(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples if sample.name == name]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        return sum(s.value for s in self.samples(name) if labels.items() <= s.labels.items())

    def processes(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]
