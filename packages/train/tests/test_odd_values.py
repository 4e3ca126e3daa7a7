"""No metric, config, output or return value ends a worker or the driver, or costs a checkpoint."""

import asyncio
import collections
import dataclasses
import enum
import json
import math
import sys
import threading

import numpy
import pytest
import torch

from rankwise import train
from rankwise.comm.runtime.channels.codec import decode, encode
from rankwise.train._storage import tensorboard
from rankwise.train._storage.metrics import loggable, scalars, snapshot
from testkit.training import load, rank, save

Pair = collections.namedtuple("Pair", "left right")
Level = enum.IntEnum("Level", "LOW")


class Unprintable:
    def __repr__(self):
        raise SystemExit(3)


class Cancelled:
    def __repr__(self):
        raise asyncio.CancelledError

    __reduce__ = __repr__


class ExitsWhenUnpickled:
    def __reduce__(self):
        return sys.exit, (3,)

    def __repr__(self):
        return "exits"


def odd_values():
    """By name: the value, and what the log has for it, or a piece of that text."""
    cycle, deep = {"x": 1}, []
    cycle["self"] = cycle
    for _ in range(5000):
        deep = [deep]
    return {
        "flops": (2**70, 2**70),
        "past floats": (-(10**400), -(10**400)),
        "past str": (2**20000, hex(2**20000)),
        "infinite": (math.inf, math.inf),
        "keys": (
            {1: 1, None: 2, (1, 2): 3, b"b": 4, numpy.int64(5): 5, Level.LOW + 5: 6},
            {"1": 1, "null": 2, "(1, 2)": 3, "b'b'": 4, "5": 5, "6": 6},
        ),
        "surrogate \ud800": ({"\udc80": 1, "text": "\ud800"}, {"\udc80": 1, "text": "\ud800"}),
        "cycle": (cycle, {"x": 1, "self": "..."}),
        "deep": (deep, "['...']"),
        "lock": (threading.Lock(), "lock object"),
        "unprintable": (Unprintable(), "Unprintable object"),
        "cancelled": (Cancelled(), "Cancelled object"),
        "exits": (ExitsWhenUnpickled(), "exits"),
        "exception": (SystemExit(1), "SystemExit(1)"),
        "pair": (Pair(1, Level.LOW), [1, 1]),
        "set": ({1}, "{1}"),
        "half": (torch.tensor([0.5], dtype=torch.bfloat16, requires_grad=True) * 2, [1.0]),
        "sparse": (torch.eye(2).to_sparse(), [[1, 0], [0, 1]]),
        "meta": (torch.empty(2, device="meta"), "meta"),
        "complex": (torch.tensor(1j), "1j"),
        "long double": (numpy.longdouble(2), 2.0),
        "objects": (numpy.array([threading.Lock()]), "lock object"),
    }


def assert_logged(logged, expected):
    assert expected in str(logged) if isinstance(expected, str) else logged == expected


@pytest.mark.parametrize("name", odd_values(), ids=ascii)
def test_any_metric_can_be_sent_and_logged(name):
    value, expected = odd_values()[name]
    logged = loggable(decode(encode(snapshot({name: value, "loss": 1}))))
    assert tensorboard.scalars(0, scalars(logged))
    stored = json.loads(json.dumps(logged))
    assert stored["loss"] == 1
    assert_logged(stored[name], expected)


def test_objects_arrive_as_they_were_when_reported():
    pair = Pair([1], Level.LOW)
    taken = snapshot({"pair": pair, (1, 2): 3})
    pair.left.append(2)
    assert decode(encode(taken)) == {"pair": Pair([1], Level.LOW), (1, 2): 3}


def test_a_run_keeps_its_checkpoints_whatever_it_reports_prints_or_returns(fit, tmp_path, capfd):
    def work(_):
        print("lone \ud800")
        for step in range(2):
            metrics = {name: value for name, (value, _) in odd_values().items()}
            save({**metrics, "nan": math.nan, "score": 10 ** (400 - step)}, {f"{rank()}": step})
        return [threading.Lock(), ExitsWhenUnpickled()][rank()]

    retention = train.CheckpointConfig(2, "score")
    with pytest.raises(train.TrainingFailedError, match=r"rank 0 .* returned can't be sent.*lock"):
        fit(work, given={"train_loop_config": torch.ones(3)}, checkpoint_config=retention)
    stored = train.Result.from_path(tmp_path / "run")
    assert [load(each, "1") for each, _ in stored.best_checkpoints] == [0, 1]
    assert load(stored.get_best_checkpoint("score", "max"), "0") == 0
    for metrics in (stored.metrics, stored.best_checkpoints[-1][1]):
        assert math.isnan(metrics["nan"])
        for name, (_, expected) in odd_values().items():
            assert_logged(metrics[name], expected)
    assert "[rank 1] lone" in capfd.readouterr().out


def test_a_config_with_no_truth_value_is_accepted(caplog):
    train.DataParallelTrainer(lambda: None, train_loop_config=torch.ones(3))
    assert "goes unused" in caplog.text


@pytest.mark.heavy
def test_any_exception_is_a_failure_that_can_be_recovered_from(fit):
    class HostileError(Exception):
        __notes__ = 5

        def __str__(self):
            raise SystemExit

        def __bool__(self):
            return False

    def work():
        errors = [SystemExit(0), KeyboardInterrupt(), HostileError(), OSError("\ud800", 2**20000)]
        step = load(train.get_checkpoint(), "step", 0)
        save({}, {"step": step + 1})
        if step < len(errors):
            raise errors[step]
        return step

    assert fit(work, 1, failure_config=train.FailureConfig(4)).return_value == 4


def test_a_dataclass_is_stored_as_a_dict():
    losses = dataclasses.make_dataclass("Losses", ["train", "by_layer"])
    assert loggable({"loss": losses(0.5, [1]), "kind": losses}) == {
        "loss": {"train": 0.5, "by_layer": [1]},
        "kind": repr(losses),
    }
