"""`rankwise serve` as users run it."""

import contextlib
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

import openai
import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

from testkit.breaking import sitecustomize as planted
from testkit.models import tiny_checkpoint
from testkit.processes import await_end, eventually, is_running, started

RANKWISE = str(Path(sys.executable).with_name("rankwise"))


class Command:
    """A running `rankwise` command."""

    def __init__(self, program, log_path):
        self.program, self._log_path = program, log_path

    @property
    def log(self):
        return self._log_path.read_text()

    def await_log(self, pattern, seconds=150):
        def found():
            is_alive = is_running(self.program)
            match = re.search(pattern, self.log)
            assert match or is_alive, self.log
            return match

        return eventually(found, seconds)

    def workers(self, replica=None):
        """By replica and rank; after a restart, the new ones."""
        found = re.findall(r"(?:Replica (\d+): )?rank (\d+) \(pid (\d+) on \S+\) holds", self.log)
        pids = {(int(owner or 0), int(rank)): int(pid) for owner, rank, pid in found}
        return [psutil.Process(pids[key]) for key in sorted(pids) if replica in (None, key[0])]

    def engine(self, replica):
        pids = re.findall(rf"Replica {replica} serves, with its engine in pid (\d+)", self.log)
        return psutil.Process(int(pids[-1]))

    def processes(self):
        return [self.program, *self.program.children(recursive=True)]


def _heed_ctrl_c():
    """A shell's background job ignores it, and so would all that the tests start."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextlib.contextmanager
def rankwise(*arguments, kind=Command, prefix=(), **options):
    with (
        tempfile.NamedTemporaryFile("a") as log,
        started(
            [*prefix, RANKWISE, *map(str, arguments)],
            stderr=log,
            preexec_fn=_heed_ctrl_c,
            **options,
        ) as program,
    ):
        yield kind(program, Path(log.name))


class Server(Command):
    def connect(self, api_key):
        self.name, self.url = self.await_log(r"(?m)^Serving (.+) at (\S+)/v1\n").groups()
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0)
        self._headers = {"Authorization": f"Bearer {api_key}"}

    def get(self, path):
        return requests.get(self.url + path, headers=self._headers, timeout=60)

    def post(self, path, body=None, **options):
        headers = {"Content-Type": "application/json", **self._headers}
        return requests.post(self.url + path, json=body, headers=headers, timeout=60, **options)

    def complete(self, prompt, **options):
        return self.client.completions.create(prompt=prompt, **{"model": self.name} | options)

    def chat(self, messages, **options):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self.client.chat.completions.create(model=self.name, messages=messages, **options)

    def metric(self, name, **labels):
        """The sum of the series with those labels."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        wanted = {(label, str(value)) for label, value in labels.items()}
        samples = (s for family in families for s in family.samples if s.name == f"vllm:{name}")
        values = [sample.value for sample in samples if wanted <= sample.labels.items()]
        assert values, f"there is no metric {name}"
        return sum(values)

    def await_replicas(self, count, seconds=150):
        eventually(lambda: self.metric("replica_serving") == count, seconds)

    def is_idle(self):
        busy = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        return not any(map(self.metric, busy))

    def memory(self):
        return sum(process.memory_info().rss for process in self.processes())


@contextlib.contextmanager
def serving(model, *flags, api_key=None, **options):
    """A server that is ready. If it still runs in the end, it must exit cleanly on SIGTERM."""
    keyed = ["--api-key", api_key] if api_key else []
    with rankwise("serve", model, "--port", 0, *flags, *keyed, kind=Server, **options) as server:
        server.connect(api_key or "none")
        with server.client:
            yield server
        if is_running(server.program):
            processes = server.processes()
            with contextlib.suppress(psutil.NoSuchProcess):  # a replica may be out
                processes += server.workers()
            server.program.terminate()
            assert server.program.wait(15) == 0, server.log
            await_end(processes)
        assert "Traceback" not in server.log, server.log


def breakable(*flags, **variables):
    """A server of a model with a long context, which the seeds in `planted` break."""
    paths = os.pathsep.join([str(Path(planted.__file__).parent), os.environ["PYTHONPATH"]])
    model = tiny_checkpoint("mistral", max_position_embeddings=100_000)
    return serving(model, *flags, env=os.environ | variables | {"PYTHONPATH": paths})
