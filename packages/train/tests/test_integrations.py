"""What the integrations do without starting workers."""

import importlib
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwise.train._integrations.checkpoints import choose_uploaders
from rankwise.train.tune import TuneReportCallback


@given(st.lists(st.dictionaries(st.sampled_from("abcd"), st.integers(0, 2)), min_size=1))
def test_each_file_is_uploaded_by_the_lowest_rank_that_has_its_newest_copy(listings):
    expected = {}
    copies = [(-t, rank, name) for rank, own in enumerate(listings) for name, t in own.items()]
    for _, rank, name in sorted(copies):
        expected.setdefault(name, rank)
    assert choose_uploaders(listings) == expected


@pytest.mark.parametrize(
    ("module", "missing", "command"),
    [
        ("lightning", "lightning", "pip install lightning"),
        ("transformers", "accelerate", "pip install transformers accelerate"),
    ],
)
def test_a_missing_library_gives_the_install_command(module, missing, command, monkeypatch):
    name = f"rankwise.train._integrations.{module}"
    monkeypatch.delitem(sys.modules, name, raising=False)
    for each in [missing, *(each for each in sys.modules if each.startswith(f"{missing}."))]:
        monkeypatch.setitem(sys.modules, each, None)
    with pytest.raises(ModuleNotFoundError, match=command):
        importlib.import_module(name)


def test_a_missing_tune_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'ray\[tune\]'"):
        TuneReportCallback()
