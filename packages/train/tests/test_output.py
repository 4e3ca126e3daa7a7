"""What workers print: in the driver, in the run folder, and after a crash."""

import contextlib
import ctypes
import io
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import types

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from rankwise import train
from rankwise.train._controller.output import collector, files, spool
from rankwise.train._controller.output.text import LineSplitter, tagged
from rankwise.train._storage.location import Location
from rankwise.train._worker.output import END_MARK
from testkit.clusters import ray_cluster
from testkit.processes import eventually
from testkit.training import first_time, rank

pytestmark = pytest.mark.usefixtures("shared_supervisor")
LAUNCHERS = ["mp", pytest.param("ray", marks=pytest.mark.heavy)]
ONE = train.ScalingConfig(1, launcher="mp")  # even while the Ray cluster below runs


@pytest.fixture(scope="module", params=LAUNCHERS)
def launcher(request):
    """On Ray, no worker is on the driver's node, so their output comes over sockets."""
    is_ray = request.param == "ray"
    with ray_cluster({"num_cpus": 0}, {"num_cpus": 2}) if is_ray else contextlib.nullcontext():
        yield request.param


def logged(folder, rank):
    """A rank's lines, with None where an attempt begins."""
    lines = (folder / f"run/logs/rank-{rank}.log").read_bytes().split(b"\n")[:-1]
    return [None if b"an attempt begins on rank" in line else line for line in lines]


@given(st.lists(st.sampled_from([b"a", b"\xc3\xa9", b"\n", b"\r", END_MARK])), st.integers(1, 40))
def test_how_the_bytes_arrive_changes_nothing(pieces, size):
    def through(chunks):
        splitter = LineSplitter()
        kept, shown = map(b"".join, zip(*map(splitter.add, chunks), strict=True))
        return kept, shown and tagged(0, shown), splitter.ends

    data = b"".join([*pieces, END_MARK])
    whole = through([data])
    assert through(data[i : i + size] for i in range(0, len(data), size)) == whole
    assert whole[0].replace(b"\n", b"") == data.replace(END_MARK, b"").replace(b"\n", b"")
    assert whole[2] == pieces.count(END_MARK) + 1


def test_every_kind_of_output_is_shown_once_and_kept(fit, two, tmp_path, capfd):
    def work():
        print("python", rank(), "é \ud800")
        os.write(1, b"invalid \xff\n")
        ctypes.CDLL(None).printf(b"printf\n")
        subprocess.run("echo child; echo warning >/dev/stderr", shell=True, check=True)
        list(DataLoader([0], num_workers=1, collate_fn=lambda _: print("loader") or 0))
        print("10%\r50%\r100%")
        print("unfinished", end="")

    fit(work, two)
    time.sleep(0.5 * (two.launcher == "ray"))  # Ray would forward its copy a little later
    shown = capfd.readouterr()
    for each in range(2):
        first, middle = f"python {each} é \\ud800", ["printf", "child", "loader"]
        lines = [line for line in shown.out.splitlines() if line.startswith(f"[rank {each}] ")]
        expected = [first, "invalid \\xff", *middle, "100%", "unfinished"]
        assert lines == [f"[rank {each}] {line}" for line in expected]
        assert shown.err.count(f"[rank {each}] warning\n") == 1
        kept = logged(tmp_path, each)
        kept.remove(b"warning")
        assert kept[:3] == [None, first.encode(), b"invalid \xff"]
        assert kept[3:] == [*map(str.encode, middle), b"10%\r50%\r100%", b"unfinished"]
    assert len(shown.out.splitlines()) == 14


def test_last_words_are_kept_across_attempts_and_runs(fit, two, tmp_path):
    def work():
        print("working")
        if rank() == 1 and first_time(tmp_path / "killed"):
            ctypes.CDLL(None).printf(b"dying\n")
            os.write(1, b"last words")
            os.kill(os.getpid(), signal.SIGKILL)
        sys.stdout.close()
        os.close(1)

    for _ in range(2):
        fit(work, two, failure_config=train.FailureConfig(1))
    attempt = [None, b"working"]
    assert logged(tmp_path, 1) == [*attempt, b"dying", b"last words", *attempt * 2]
    assert logged(tmp_path, 0)[-4:] == attempt * 2


def crash(kind):
    if kind == "Segmentation fault":
        ctypes.string_at(0)
    elif kind == "Aborted":
        os.abort()
    signal.raise_signal(signal.SIGBUS)


@pytest.mark.parametrize("kind", ["Segmentation fault", "Aborted", "Bus error"])
def test_a_crash_shows_the_ranks_stack(fit, two, tmp_path, caplog, kind):
    def doomed():
        if rank() == 1 and first_time(tmp_path / "crashed"):
            crash(kind)
        elif rank() == 1:
            threading.Thread(target=crash, args=(kind,)).start()
        time.sleep(999)

    with pytest.raises(train.TrainingFailedError) as caught:
        fit(doomed, two, failure_config=train.FailureConfig(1, unwind_timeout_s=0))
    log = (tmp_path / "run/logs/rank-1.log").read_text()
    for text in (caplog.text, str(caught.value), log):
        assert all(each in text for each in (f"error: {kind}", " in crash\n", " in doomed\n"))
    assert "The thread that crashed" in str(caught.value)
    assert "call_loop" not in str(caught.value)
    assert "Fatal" not in (tmp_path / "run/logs/rank-0.log").read_text()


def test_a_crash_while_the_function_is_unpickled_shows_its_stack(fit):
    class Crashing:
        def __reduce__(self):
            return crash, ("Aborted",)

    with pytest.raises(train.TrainingFailedError, match=r"(?s)Aborted.* in crash\n"):
        fit(lambda _: None, ONE, given={"train_loop_config": Crashing()})


def test_a_childs_crash_is_not_taken_for_the_ranks(fit):
    def work():
        if os.fork() == 0:
            crash("Aborted")
        os.wait()
        os._exit(1)

    with pytest.raises(train.TrainingFailedError, match="status 1") as caught:
        fit(work, ONE)
    assert "crashed" not in str(caught.value)


def test_an_executor_has_shown_all_output_when_training_ends(launcher, tmp_path, capsys):
    storage = tmp_path / "run"
    executor = train.BackendExecutor(train.BackendConfig(), launcher=launcher, storage_path=storage)
    executor.start()
    try:
        for word in ("first", "second"):
            executor.start_training(lambda word=word: print(word, end=""))
            executor.finish_training()
            assert capsys.readouterr().out == f"[rank 0] {word}\n"
    finally:
        executor.shutdown()
    assert logged(tmp_path, 0) == [None, b"first", None, b"second"]


def flood():
    """From native code that holds the GIL, and far more than any buffer takes."""
    lines = b"".join(b"%099d\n" % number for number in range(10_000))
    for _ in range(20):
        assert ctypes.PyDLL(None).write(1, lines, len(lines)) == len(lines)


def test_a_flood_is_neither_lost_nor_stuck(fit, two, tmp_path, capsys):
    fit(flood, two)
    assert capsys.readouterr().out.count("\n") == 400_000
    assert list(map(int, logged(tmp_path, 1)[1:])) == [*range(10_000)] * 20


def test_a_stream_that_takes_nothing_does_not_hold_training_up(fit, tmp_path, monkeypatch):
    class Stalled(io.StringIO):
        def write(self, text):
            released.wait()
            return super().write(text)

    released = threading.Event()
    monkeypatch.setattr(spool, "_STALL_SECONDS", 0.5)
    with contextlib.redirect_stdout(Stalled()), contextlib.ExitStack() as undo:
        undo.callback(released.set)
        fit(flood, ONE)
        threads = [each for each in threading.enumerate() if each.name == "rankwise-print"]
        released.set()
        for thread in threads:
            thread.join(30)
        assert "output is missing here" in sys.stdout.getvalue()
    assert logged(tmp_path, 0)[-1] == b"%099d" % 9_999


def test_a_log_that_cannot_be_written_only_warns(fit, tmp_path, caplog, capsys):
    (tmp_path / "run/logs").mkdir(parents=True)
    (tmp_path / "run/logs/rank-0.log").symlink_to("/dev/full")
    fit(lambda: print("hello"))
    assert caplog.text.count("cannot write the log") == 1
    assert "[rank 0] hello" in capsys.readouterr().out
    assert logged(tmp_path, 1) == [None, b"hello"]


def test_a_log_leaves_room_on_its_disk(tmp_path, monkeypatch):
    def disk(_):
        used = sum(path.stat().st_size for path in tmp_path.glob("logs/*"))
        return types.SimpleNamespace(f_blocks=1, f_frsize=1, f_bavail=2**22 - used)

    monkeypatch.setattr(os, "fstatvfs", disk)
    log = files.open_log(Location.of(tmp_path), 0)
    for number in range(10_000):
        log.append(b"%999d\n" % number)
    log.close()
    kept = b"".join((tmp_path / f"logs/rank-0.log{end}").read_bytes() for end in (".1", ""))
    assert 2**17 < len(kept) < 2**20
    assert list(map(int, kept.split())) == list(range(10_000 - len(kept) // 1000, 10_000))


def test_a_log_at_a_url_is_uploaded_while_a_rank_prints_steadily(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(collector, "_FLUSH_SECONDS", 0.5)

    class AwaitUpload(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            try:
                eventually(lambda: fsspec.filesystem("memory").glob(f"/{tmp_path.name}/run/logs/*"))
            finally:
                (tmp_path / "seen").touch()

    def work():
        train.report({})
        while not (tmp_path / "seen").exists():
            print("a step")
            time.sleep(0.002)

    result = fit(work, ONE, storage_path=f"memory://{tmp_path.name}", callbacks=[AwaitUpload()])
    assert result.metrics_history == [{}]


def test_logs_at_a_url_have_the_last_words_of_each_run(fit, tmp_path):
    def work():
        for number in range(1000):
            print(f"{number:499}")
        os.write(1, b"-1")
        os.kill(os.getpid(), signal.SIGKILL)

    url = f"memory://{tmp_path.name}"
    for _ in range(2):
        with pytest.raises(train.TrainingFailedError):
            fit(work, ONE, storage_path=url)
    memory = fsspec.filesystem("memory")
    parts = [memory.cat_file(path) for path in sorted(memory.ls(f"{url}/run/logs", detail=False))]
    memory.rm(url, recursive=True)
    lines = itertools.chain(*map(bytes.splitlines, parts))
    assert len(parts) > 2
    assert [int(line) for line in lines if b"attempt" not in line] == [*range(1000), -1] * 2
