"""Whole runs on local workers: results, logs, checkpoints and storage."""

import json
import math
import os
import pty
import shutil
import struct
import threading
from pathlib import Path

import pytest
import torch

from rankwise import comm, train
from rankwise.train.torch import prepare_data_loader
from testkit import processes
from testkit.processes import eventually
from testkit.training import load, rank, save, steps

pytestmark = pytest.mark.usefixtures("shared_supervisor")

RELEASED_RUN = Path(__file__).with_name("run-version-1")


def counting(stop):
    """Counts on from its checkpoint, with a shard for each rank. Returns where it began."""

    def work():
        start = load(train.get_checkpoint(), f"ranks/{rank()}.json", 0)
        for step in range(start + 1, stop + 1):
            save({"step": step}, {f"ranks/{rank()}.json": step})
        return start

    return work


def tensorboard_scalars(folder):
    from tensorboardX.proto.event_pb2 import Event

    for path in sorted(folder.iterdir()):
        data = path.read_bytes()
        while data:
            (size,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            yield from ((each.tag, event.step, each.simple_value) for each in event.summary.value)


def test_a_run_gives_results_logs_output_and_callbacks(fit, tmp_path, capsys):
    class Listener(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            heard.append(
                (run_context.run_config.name, [m.get("rank") for m in metrics], checkpoint)
            )

    def work(config):
        print("hello", "from", rank())
        for step in range(2 + rank()):
            metrics = {"step": step, "rank": rank(), "val": {"loss": torch.tensor(config["loss"])}}
            save(metrics, {"whole.json": step} if rank() == 0 else {})
        loader = prepare_data_loader(
            torch.utils.data.DataLoader(train.get_dataset_shard("numbers"))
        )
        return list(map(int, loader)), train.get_context().get_experiment_name()

    heard, given = [], {"train_loop_config": {"loss": 0.5}, "datasets": {"numbers": [*range(5)]}}
    result = fit(work, given=given, callbacks=[Listener()])

    history = [{"step": step, "rank": 0, "val": {"loss": 0.5}} for step in range(2)]
    assert (result.metrics_history, result.metrics) == (history, history[-1])
    assert result.return_values == [([0, 2, 4], "run"), ([1, 3], "run")]
    assert load(result.checkpoint, "whole.json") == 1
    assert heard[1:] == [("run", [0, 1], result.checkpoint), ("run", [None, 1], None)]
    assert result.path == str(tmp_path / "run")
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["metrics"] for line in lines] == history
    assert ("val/loss", 1, 0.5) in tensorboard_scalars(tmp_path / "run/tensorboard")
    printed = capsys.readouterr()
    assert sorted(printed.out.splitlines()) == ["[rank 0] hello from 0", "[rank 1] hello from 1"]
    assert "[run] round 1: step=1 rank=0 val/loss=0.5" in printed.err
    assert "\x1b" not in printed.err


def test_a_terminal_gets_a_live_table(tmp_path):
    script = processes.python(f"""
        from rankwise import train

        run = train.RunConfig(name="[b]run", storage_path={str(tmp_path)!r})
        train.DataParallelTrainer(lambda: train.report({{"[/x]": 0.125}}), run_config=run).fit()
    """)
    screen, terminal = pty.openpty()
    with processes.started(script, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as program:
        os.close(terminal)
        shown = b""
        with open(screen, "rb", buffering=0) as output, pytest.raises(OSError, match="error"):  # noqa: PT012
            while True:
                shown += output.read(65_536)
        assert program.wait() == 0
    rows = [" ".join(line.split()) for line in shown.decode().splitlines()]
    assert "│ [/x] │ 0.125 │" in rows
    assert any(row.startswith("┃") and "[b]run" in row for row in rows)


def test_report_is_no_barrier_and_a_slow_round_names_its_rank(fit, tmp_path, caplog):
    class Releaser(threading.Thread):
        def run(self):
            eventually(lambda: "held up" in caplog.text, 60)
            (tmp_path / "go").touch()

    def dawdle():
        eventually((tmp_path / "go").exists, 60)

    def work():
        if rank() == 0:
            eventually((tmp_path / "reported").exists, 60)
            dawdle()
        for step in range(3):
            train.report({"step": step})
        (tmp_path / "reported").touch()

    Releaser().start()
    result = fit(work, failure_config=train.FailureConfig(stall_warning_s=0.5))
    assert steps(result) == [0, 1, 2]
    assert "a round of reports has been held up" in caplog.text
    assert "rank 0 (pid" in caplog.text
    assert "in dawdle" in caplog.text


def test_retention_and_a_users_resume_source(fit):
    def work(scores):
        for score in scores:
            save({"score": score}, {"score.json": score}, checkpoint_dir_name="[epoch]")

    def kept(result):
        on_disk = {path.name for path in Path(result.path).iterdir() if "epoch" in path.name}
        assert on_disk == {Path(each.path).name for each, _ in result.best_checkpoints}
        return [str(load(each, "score.json")) for each, _ in result.best_checkpoints]

    retention = train.CheckpointConfig(1, "score", "min")
    given = {"train_loop_config": [3, math.nan, 1, 2, math.nan]}
    first = fit(work, 1, given=given, checkpoint_config=retention)
    assert kept(first) == ["1", "nan"]
    assert first.best_checkpoint == first.get_best_checkpoint("score", "max")
    assert load(first.best_checkpoint, "score.json") == 1

    given = {"train_loop_config": [5, 0, 4], "resume_from_checkpoint": first.best_checkpoint}
    assert kept(fit(work, 1, given=given, checkpoint_config=retention)) == ["1", "0", "4"]


def test_a_missing_shard_keeps_a_checkpoint_from_being_published(fit, caplog):
    result = fit(lambda: counting(3 - rank())())
    assert steps(result) == [1, 2, 3]
    assert load(result.checkpoint, "ranks/0.json") == load(result.checkpoint, "ranks/1.json") == 2
    assert "no shard from rank 1" in caplog.text


@pytest.fixture
def released_run(tmp_path):
    """Three steps of `counting`, as the first release stored them."""
    return Path(shutil.copytree(RELEASED_RUN, tmp_path / "run"))


def test_a_run_in_format_1_opens_and_resumes(fit, released_run):
    stored = train.Result.from_path(released_run)
    assert steps(stored) == [1, 2, 3]
    assert [load(each, "ranks/1.json") for each, _ in stored.best_checkpoints] == [1, 2, 3]
    result = fit(counting(4))
    assert (result.return_values, steps(result)) == ([3, 3], [1, 2, 3, 4])


def test_a_resumed_run_still_needs_every_shard_and_loses_nothing(fit, released_run):
    def work():
        if rank() == 0:
            save({"step": 4}, {"ranks/0.json": 4})
            train.report({}, train.get_checkpoint(), delete_local_checkpoint_after_upload=True)

    result = fit(work, checkpoint_config=train.CheckpointConfig(num_to_keep=1))
    assert load(result.checkpoint, "ranks/1.json") == 3
    assert "4" in [path.read_text() for path in released_run.glob("*/ranks/0.json")]


def test_a_truncated_shard_falls_back_with_a_warning(fit, released_run, caplog):
    os.truncate(max(released_run.glob("*/ranks/1.json")), 0)
    os.truncate(released_run / "metrics.jsonl", (released_run / "metrics.jsonl").stat().st_size - 9)
    result = fit(counting(4))
    assert (result.return_values, steps(result)) == ([2, 2], [1, 2, 3, 4])
    assert "ranks/1.json has 0 bytes, not 1" in caplog.text


def test_a_newer_format_is_refused_and_left_alone(fit, released_run):
    manifest = max(released_run.glob("*/rankwise-manifest.json"))
    manifest.write_text('{"version": 2}')
    with pytest.raises(comm.RankwiseError, match=r"version 2.*upgrade"):
        fit(counting(4))
    assert len((released_run / "metrics.jsonl").read_text().splitlines()) == 3
    assert manifest.exists()


def test_the_same_name_resumes_after_the_driver_is_killed_in_mid_save(fit, tmp_path, caplog):
    script = processes.python(f"""
        import time
        from rankwise import train
        from testkit.training import rank, save

        def work():
            for step in (1, 2, 3)[: 3 - rank()]:
                save({{"step": step}}, {{f"ranks/{{rank()}}.json": step}})
            time.sleep(99)

        train.DataParallelTrainer(
            work,
            scaling_config=train.ScalingConfig(num_workers=2),
            run_config=train.RunConfig(name="run", storage_path={str(tmp_path)!r}),
        ).fit()
    """)
    with processes.started(script) as driver:
        eventually(lambda: len(list(tmp_path.glob("run/*/rankwise-manifest.json"))) == 2, 60)
        eventually(lambda: len(list(tmp_path.glob("run/*/ranks/0.json"))) == 3)
        with pytest.raises(comm.RankwiseError, match="another run is using"):
            fit(counting(4))
        family = driver.children(recursive=True)
        driver.kill()
        processes.await_end([driver, *family])
    result = fit(counting(4))
    assert (result.return_values, steps(result)) == ([2, 2], [1, 2, 3, 4])
    assert "was never completed" in caplog.text
    assert len(list(tmp_path.glob("run/checkpoint*"))) == 4


@pytest.fixture
def ftp_url(tmp_path):
    script = processes.python(f"""
        from pyftpdlib import authorizers, handlers, servers

        handlers.FTPHandler.authorizer = users = authorizers.DummyAuthorizer()
        users.add_user("user", "word", {str(tmp_path)!r}, perm="elradfmw")
        server = servers.FTPServer(("127.0.0.1", 0), handlers.FTPHandler)
        print(server.address[1], flush=True)
        server.serve_forever()
    """)
    with open(os.devnull, "w") as null, processes.started(script, stderr=null) as server:
        yield f"ftp://user:word@127.0.0.1:{int(server.stdout.readline())}/runs"


def test_checkpoints_go_to_a_url_in_the_background(fit, ftp_url, tmp_path):
    def work():
        start = load(train.get_checkpoint(), f"ranks/{rank()}.json", 0)
        for step in range(start + 1, start + 5):
            files = {f"ranks/{rank()}.json": step} if step % 2 == 0 else {}
            save({"step": step}, files, checkpoint_upload_mode=train.CheckpointUploadMode.ASYNC)
        return start

    for start in (0, 4):
        result = fit(work, storage_path=ftp_url, checkpoint_config=train.CheckpointConfig(1))
        assert result.return_values == [start] * 2
    result.checkpoint.update_metadata({"note": "kept"})
    for stored in map(train.Result.from_path, (f"{ftp_url}/run", tmp_path / "runs/run")):
        assert steps(stored) == list(range(1, 9))
        assert [load(each, "ranks/1.json") for each, _ in stored.best_checkpoints] == [8]
        assert stored.checkpoint.get_metadata() == {"note": "kept"}


def test_a_users_function_uploads_to_a_url(fit, ftp_url):
    def upload(checkpoint, name):
        storage = train.get_context().get_storage()
        path = storage.build_checkpoint_path_from_name(name)
        storage.storage_filesystem.makedirs(path, exist_ok=True)
        storage.storage_filesystem.put_file(f"{checkpoint.path}/a.json", f"{path}/b.json")
        return train.Checkpoint(path, storage.storage_filesystem)

    def work(config):
        save({}, {"a.json": 1} if rank() == 0 else {}, checkpoint_upload_fn=upload)
        return [load(each.checkpoint, "b.json") for each in train.get_all_reported_checkpoints()]

    result = fit(work, storage_path=ftp_url, given={"train_loop_config": {"lr": 1}})
    assert result.return_values == [[1], [1]]
    assert train.Result.from_path(f"{ftp_url}/run").config == {"lr": 1}


def test_storage_that_workers_cannot_see_is_an_error(fit):
    def work():
        save({}, {"a.json": 1}, checkpoint_upload_mode=train.CheckpointUploadMode.ASYNC)

    with pytest.raises(train.TrainingFailedError, match="shared folder or a URL"):
        fit(work, 1, storage_path="memory://runs")


def test_importing_it_imports_no_framework_that_is_not_used():
    script = """
        import sys
        import rankwise.train.jax, rankwise.train.tensorflow, rankwise.train.torch
        print({"ray", "jax", "tensorflow", "pandas", "rankwise.dag"} & set(sys.modules))
    """
    assert processes.run(processes.python(script)).stdout == "set()\n"


def test_a_checkpoint_folder_that_was_never_marked_goes_only_if_it_is_empty(fit, tmp_path):
    run = tmp_path / "run"
    fit(counting(1))
    for name in ("checkpoint_000007_0123abcd", "checkpoint_000008_0123abcd", "plots"):
        (run / name).mkdir()
    (run / "checkpoint_000008_0123abcd/.rankwise-0123456789abcdef").touch()
    (own := run / "checkpoint_000009_0123abcd").mkdir()
    (own / "weights").touch()
    fit(counting(2))
    assert list(run.glob("*_0123abcd")) == [own]
    assert (run / "plots").is_dir()
