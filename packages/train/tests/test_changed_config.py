"""The record of a run's `train_loop_config`, and the warning when a resumed run's differs."""

import argparse
import dataclasses
import functools
import json
import math
import os
import pickle
import shutil
import threading
from pathlib import Path

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rankwise import train
from rankwise.train._storage.config_values import describe_config, differences
from testkit import processes
from testkit.training import save

pytestmark = pytest.mark.usefixtures("shared_supervisor")


def stored(config):
    return json.loads(json.dumps(describe_config(config)))


def changes(old, new):
    return list(differences(stored(old), describe_config(new)))


@dataclasses.dataclass
class Schedule:
    warmup: int
    login: str = dataclasses.field(default="", repr=False)


class Plain:
    def __init__(self, rate):
        self.rate, self._cache = rate, id(self)


class Hostile:
    def __repr__(self):
        raise SystemExit


def test_a_resumed_run_shows_what_changed_since_its_checkpoint(fit, caplog):
    def work(config):
        if config["saves"]:
            save({}, {"a.json": 1})

    def run(saves=True, **config):
        caplog.clear()
        config |= {"saves": saves, "hook": lambda: 0, "hf_token": os.urandom(8).hex()}
        result = fit(work, 1, given={"train_loop_config": config})
        assert result.config is config
        return result, [line.strip() for line in caplog.text.splitlines() if " -> " in line]

    assert run(False, lr=9)[1] == []
    assert run(lr=0.1, model={"layers": 2})[1] == []  # it began afresh
    assert run(False, lr=0.1, model={"layers": 3}, decay=0)[1] == [
        "config['decay']: (absent) -> 0",
        "config['model']['layers']: 2 -> 3",
        "config['saves']: True -> False",
    ]
    assert "run resumes from checkpoint_000000_" in caplog.text
    assert run(lr=0.1, model={"layers": 2})[1] == []  # the last start saved nothing
    assert run(lr=0.2, model={"layers": 2})[1] == ["config['lr']: 0.1 -> 0.2"]
    result, lines = run(lr=0.2, model={"layers": 2})
    assert lines == []

    reopened = train.Result.from_path(result.path).config
    assert (reopened["model"], reopened["hf_token"]) == ({"layers": 2}, "<hidden>")
    assert pickle.loads(pickle.dumps(result)).config == reopened


@pytest.mark.parametrize("record", [None, b"", b'{"config": 1}', b'[{"first_round": "\xff"'])
def test_a_run_with_no_record_or_a_damaged_one_resumes(fit, tmp_path, caplog, record):
    run = Path(shutil.copytree(Path(__file__).with_name("run-version-1"), tmp_path / "run"))
    if record is not None:
        (run / "train-loop-config.json").write_bytes(record)
    assert train.Result.from_path(run).config is None
    result = fit(lambda config: train.get_checkpoint(), 1, given={"train_loop_config": {"lr": 1}})
    assert "checkpoint_000002" in result.return_value.path
    assert ("is damaged" in caplog.text, "changed" in caplog.text) == (record is not None, False)
    assert train.Result.from_path(run).config == {"lr": 1}
    assert json.loads((run / "rankwise-run.json").read_text()) == {"version": 1}


def odd_config():
    cycle = []
    cycle.append(cycle)
    branching = []
    for _ in range(40):
        branching = [branching, branching]
    return {
        "objects": [object(), Plain(1), Hostile(), threading.Lock(), iter([1]), (n for n in "a")],
        "code": [lambda: 0, Plain(1).__init__, functools.partial(max, Plain(1)), Plain, math],
        "random": [numpy.random.default_rng(), torch.Generator(), torch.nn.Linear(200, 200)],
        "arrays": [torch.ones(99, dtype=torch.bfloat16), torch.empty(99, device="meta")],
        "sparse": torch.eye(99).to_sparse(),
        "loader": torch.utils.data.DataLoader(range(9), shuffle=True),
        "numbers": [math.nan, math.inf, 10**5000, numpy.float32("nan"), 1j, "\ud800", b"\xff"],
        "keys": {1: 1, None: 2, (1, 2): 3, Plain(1): 4},
        "cycle": cycle,
        "huge": [list(range(200_000)), "x" * 10**6, dict.fromkeys(range(2000))],
        "zbranching": {"last": branching},
    }


def test_odd_values_raise_no_false_alarm():
    old, new = odd_config(), odd_config()
    assert changes(old, dict(reversed(new.items()))) == []
    del old["zbranching"]
    assert len(json.dumps(stored(old))) < 5000
    assert changes({"a": (1, 2.0), "p": Path("/x")}, {"a": [1.0, numpy.int8(2)], "p": "/x"}) == []


@pytest.mark.heavy
def test_the_hash_seed_changes_nothing():
    script = processes.python("""
        import peft
        from rankwise.train._storage.config_values import describe_config

        print(describe_config([set("abcdef"), peft.LoraConfig(target_modules=list("qkvo"))]))
    """)
    printed = {processes.run(script, env=os.environ | {"PYTHONHASHSEED": s}).stdout for s in "12"}
    assert len(printed) == 1
    assert "['k', 'o', 'q', 'v']" in printed.pop()


@pytest.mark.parametrize(
    ("make", "line"),
    [
        (Schedule, "config['warmup']: 1 -> 2"),
        (Plain, "config['rate']: 1 -> 2"),
        (lambda n: argparse.Namespace(betas=(0.9, n)), "config['betas'][1]: 1 -> 2"),
        (lambda n: functools.partial(torch.optim.SGD, lr=n), "config['lr']: 1 -> 2"),
        (lambda n: [torch.optim.SGD, torch.optim.Adam][n - 1], "config: '<SGD>' -> '<Adam>'"),
        (lambda n: [0] * n, "config: [0] -> [0, 0]"),
        (lambda n: {"max_tokens": n}, "config['max_tokens']: 1 -> 2"),
        (lambda n: {"second_pass": n}, "config['second_pass']: 1 -> 2"),
        (lambda n: {"eos_token": f"<{n}>"}, "config['eos_token']: '<1>' -> '<2>'"),
        (lambda n: {"label_key": f"y{n}"}, "config['label_key']: 'y1' -> 'y2'"),
        (lambda n: f"Qwen{n}ForSequenceClassification", "config: 'Qwen1ForSequenceClassif"),
        (lambda n: {"revision": f"{n}" + "0f" * 20}, "config['revision']: '<sha256:"),
        (lambda n: torch.nn.Linear(n, 1), "config: 'Linear(in_features=1,"),
        (lambda n: torch.full((9, 9), n).T, "config: '<torch.int64 of shape (9, 9), sha256:"),
        (lambda n: numpy.full(99, n), "config: '<int64 of shape (99,), sha256:"),
        (lambda n: [0] * 999 + [n], "config: '<1000 items, sha256:"),
        (lambda n: "a b" * 999 + str(n), "config: '<2998 characters, sha256:"),
    ],
)
def test_a_change_is_found(make, line):
    (found,) = changes(make(1), make(2))
    assert found.startswith(line)


@pytest.mark.parametrize(
    "config",
    [
        *({name: "hunter2"} for name in ("token", "HF_TOKEN", "apiKey", "db.password", "auth")),
        {"aws": {"aws_secret_access_key": "hunter2"}, "credentials": {"user": "hunter2"}},
        {"headers": {"Authorization": "hunter2", "X-Api-Key": "hunter2", "x": "Bearer hunter2"}},
        {"data": "postgres://me:hunter2@db/x", "model": "https://host/x?sig=hunter2"},
        ["--wandb-key", "hunter2", "--password=hunter2", "run --hf-token hunter2"],
        "host=db password='a hunter2' Authorization: Basic hunter2",
        {"x": "hf_hunter2AbCdEfGhIjKlMnOpQrStUvWx", "y": "sk-0123456789abcdefhunter2"},
        argparse.Namespace(secret="hunter2"),
        functools.partial(print, token="hunter2"),
        Schedule(1, "hunter2"),
        ValueError({"api_key": "hunter2"}),
        b"hunter2",
    ],
)
def test_a_secret_is_not_stored(config):
    assert "hunter2" not in json.dumps(stored(config))


plain = st.recursive(
    st.none() | st.integers(2, 99) | st.floats(0.1, 0.9) | st.text("ab", max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner),
    max_leaves=6,
)


@given(plain, plain)
def test_plain_configs_are_stored_as_they_are_and_differ_when_unequal(old, new):
    assert stored(old) == old
    assert bool(changes(old, new)) == (old != new)
