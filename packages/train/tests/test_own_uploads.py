"""Checkpoints that the user's code writes: `checkpoint_upload_fn` and NO_UPLOAD."""

import json
import os
import shutil
import signal
import tempfile
import threading
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp

from rankwise import train
from rankwise.train._storage.adoption import adopt
from rankwise.train._storage.location import Location
from rankwise.train.torch import TorchTrainer
from testkit.processes import eventually
from testkit.training import first_time, load, rank, save

pytestmark = pytest.mark.usefixtures("shared_supervisor")

Mode = train.CheckpointUploadMode


def path_in_run(name):
    return train.get_context().get_storage().build_checkpoint_path_from_name(name)


def copy_to_run(checkpoint, name):
    shutil.copytree(checkpoint.path, path_in_run(name), dirs_exist_ok=True)
    return train.Checkpoint(path_in_run(name))


def report_in_place(metrics, name, files):
    os.makedirs(path_in_run(name), exist_ok=True)
    for file, content in files.items():
        Path(path_in_run(name), file).write_text(json.dumps(content))
    train.report(metrics, train.Checkpoint(path_in_run(name)), None, Mode.NO_UPLOAD)


def manifest_of(checkpoint):
    return load(checkpoint, "rankwise-manifest.json")


@pytest.mark.parametrize("way", ["function", "in place"])
def test_they_are_published_whole_pruned_and_resumed_after_a_kill(fit, tmp_path, way):
    def work():
        start = load(train.get_checkpoint(), f"{rank()}.json", 0)
        for step in range(start + 1, 5):
            if (rank(), step) == (1, 3) and first_time(tmp_path / "killed"):
                eventually(lambda: len(list(tmp_path.glob("run/*/rankwise-unfinished"))) == 2)
                train.get_all_reported_checkpoints()
                os.kill(os.getpid(), signal.SIGKILL)
            files = {f"{rank()}.json": step}
            if way == "function":
                save({"step": step}, files, checkpoint_upload_fn=copy_to_run)
            else:
                report_in_place({"step": step}, f"checkpoint-{step}", files)
        return start

    retention, failures = train.CheckpointConfig(1), train.FailureConfig(1)
    result = fit(work, checkpoint_config=retention, failure_config=failures)
    assert result.return_values == [2, 2]
    assert list(map(str, tmp_path.glob("run/checkpoint*"))) == [result.checkpoint.path]
    assert [load(result.checkpoint, f"{r}.json") for r in (0, 1)] == [4, 4]
    manifest = manifest_of(train.Result.from_path(result.path).checkpoint)
    assert (manifest["version"], manifest["shard_ranks"]) == (1, [0, 1])
    assert manifest["files"] == {"0.json": 1, "1.json": 1}


def test_a_rank_that_stops_writing_its_shard_keeps_a_folder_from_being_published(fit, caplog):
    def work():
        for step in range(2 - rank()):
            report_in_place({}, f"step-{step}", {f"{rank()}.json": step})

    assert Path(fit(work).checkpoint.path).name == "step-0"
    assert "no shard from rank 1" in caplog.text


def test_a_background_function_gets_the_callers_folder_and_then_it_is_deleted(fit, tmp_path):
    def work():
        def upload(checkpoint, name):
            assert written.wait(30)
            return copy_to_run(checkpoint, name)

        folders = []
        for deletes in (None, False):
            written, folder = threading.Event(), tempfile.mkdtemp(dir=tmp_path)
            checkpoint = train.Checkpoint.from_directory(folder)
            train.report({}, checkpoint, "own", Mode.ASYNC, deletes, checkpoint_upload_fn=upload)
            Path(folder, "late.json").write_text("1")
            written.set()
            train.get_all_reported_checkpoints()
            folders.append(os.path.exists(folder))
        return folders

    result = fit(work, 1)
    assert result.return_value == [False, True]
    assert [load(each, "late.json") for each, _ in result.best_checkpoints] == [1, 1]
    assert Path(result.checkpoint.path).name.startswith("own_000001_")


def test_misuse_is_refused_and_loses_no_checkpoint(fit, tmp_path):
    def work():
        report_in_place({"step": 0}, "first", {"a.json": 1})
        (first,) = (each.checkpoint for each in train.get_all_reported_checkpoints())
        for written, error, message in [
            (first, ValueError, "is an earlier checkpoint"),
            (train.Checkpoint(tmp_path), ValueError, "directly in"),
            (train.Checkpoint(path_in_run("")), ValueError, "directly in"),
            (train.Checkpoint(path_in_run("first/inner")), ValueError, "directly in"),
            (train.Checkpoint(path_in_run("tensorboard")), ValueError, "of its own"),
            (train.Checkpoint(path_in_run("absent")), FileNotFoundError, "is no folder"),
            (None, TypeError, "must return the Checkpoint"),
        ]:
            with pytest.raises(error, match=message):
                train.report({}, first, checkpoint_upload_fn=lambda *_, given=written: given)
        with pytest.raises(ValueError, match="never call"):
            train.report({}, first, None, Mode.NO_UPLOAD, checkpoint_upload_fn=copy_to_run)
        # A copy of a checkpoint brings its manifest along.
        train.report({"step": 1}, first, None, Mode.SYNC, True, checkpoint_upload_fn=copy_to_run)

    stored = train.Result.from_path(fit(work, 1).path).best_checkpoints
    assert [(load(each, "a.json"), m["step"]) for each, m in stored] == [(1, 0), (1, 1)]
    assert manifest_of(stored[1][0])["files"] == {"a.json": 1}


def test_a_folder_at_a_url_is_adopted(tmp_path):
    store, run = fsspec.filesystem("memory"), Location.of(f"memory://{tmp_path.name}/run")
    store.pipe_file(f"{run.path}/own/a", b"1")
    try:
        assert adopt(run, train.Checkpoint(f"{run.path}/own/", store), "new", ()) == "own"
        assert set((run / "own").files()) == {"a", "rankwise-unfinished"}
    finally:
        store.rm(run.path, recursive=True)


@pytest.mark.heavy
def test_torchs_distributed_checkpoint_saves_in_the_background(fit):
    def work():
        state = {f"own{rank()}": torch.full((1000,), rank() + 1.0)}
        if checkpoint := train.get_checkpoint():
            state[f"own{rank()}"].zero_()
            dcp.load(state, checkpoint_id=checkpoint.path)
            return state[f"own{rank()}"].sum().item()

        def await_save(checkpoint, name):
            saved.result()
            return checkpoint

        saved = dcp.async_save(state, checkpoint_id=path_in_run("sharded"))
        checkpoint = train.Checkpoint(path_in_run("sharded"))
        return train.report({}, checkpoint, None, Mode.ASYNC, checkpoint_upload_fn=await_save)

    fit(work, trainer=TorchTrainer)
    assert fit(work, trainer=TorchTrainer).return_values == [1000, 2000]
