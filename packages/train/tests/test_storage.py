"""Run folders: literal names, whole checkpoints, readers of live runs, growth and failures."""

import errno
import json
import os
import threading
import time
import uuid
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from rankwise import comm, train
from rankwise.train._controller.run_folder import RunFolder
from rankwise.train._controller.stalls import find_stall
from rankwise.train._storage import transfer
from rankwise.train._storage.location import Location
from rankwise.train._storage.manifest import Manifest
from rankwise.train._worker.protocol import TrainStatus
from testkit.processes import eventually, limit_file_size
from testkit.training import AWKWARD_TREE, load, make_tree, rank, save, save_tree, steps, tree_of

pytestmark = pytest.mark.usefixtures("shared_supervisor")


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    make_tree(tmp_path / "source", AWKWARD_TREE)
    return tmp_path / "source"


@pytest.fixture
def memory():
    yield (url := f"memory://{uuid.uuid4().hex}")
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.fixture(params=["local", "memory"])
def storage(request, tmp_path):
    is_local = request.param == "local"
    return Location.of(tmp_path / "a::b" if is_local else request.getfixturevalue("memory"))


def opened(location, num_to_keep=None):
    run = RunFolder(location, train.CheckpointConfig(num_to_keep), None)
    run.rewind()
    return run


def publish(run, source, round_):
    folder, contents = run.location / f"c[{round_}]*", transfer.contents_of(str(source))
    transfer.upload(Location.of(source), contents, folder)
    run.logs.add(round_, {"step": round_})
    run.publish(
        folder, Manifest(round_, 0, 1, {"step": round_}, contents.files, [0], contents.modes)
    )


def stored(location):
    return train.Result.from_path(location.path, location.filesystem)


def test_names_are_literal_and_a_checkpoint_comes_back_as_given(storage, source, tmp_path):
    names = ["run1", "run[1]", "run*", "run?", "é #"]
    for name in names:
        run = opened(storage / name, num_to_keep=1)
        for round_ in range(3):
            publish(run, source, round_)
        run.close()
    for name in names:
        result = stored(storage / name)
        assert steps(result) == [0, 1, 2]
        assert {each.name for each in (storage / name).folders()} == {"c[2]*", "tensorboard"}
        assert tree_of(result.checkpoint.to_directory(tmp_path / name)) == AWKWARD_TREE
        with result.checkpoint.as_directory() as folder:
            assert tree_of(folder) == AWKWARD_TREE


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (os.mkfifo, "is a pipe"),
        (lambda path: path.symlink_to("nowhere"), "link to nothing"),
        (lambda path: path.symlink_to("."), "link to a folder around it"),
    ],
)
def test_what_cannot_be_stored_is_named(tmp_path, make, text):
    make(tmp_path / "odd")
    with pytest.raises(OSError, match=f"odd .*{text}"):
        transfer.contents_of(str(tmp_path))


def test_a_manifest_changes_nothing_outside_the_copy(storage, source, tmp_path):
    run = opened(storage / "run")
    publish(run, source, 0)
    run.close()
    manifest = run.published[0].folder / "rankwise-manifest.json"
    modes = {"../source": 0o700, "../made": 0o700, str(source / "secret"): 0o777}
    manifest.write(json.dumps(json.loads(manifest.read()) | {"modes": modes}).encode())
    mode = source.stat().st_mode
    stored(run.location).checkpoint.to_directory(tmp_path / "copy")
    assert (source.stat().st_mode, tree_of(source)) == (mode, AWKWARD_TREE)
    assert not (tmp_path / "made").exists()


def test_a_reader_always_finds_a_checkpoint_of_a_run_that_prunes(tmp_path, source, caplog):
    run = opened(Location.of(tmp_path / "run"), num_to_keep=1)
    publish(run, source, 0)
    writer = threading.Thread(target=lambda: [publish(run, source, i) for i in range(1, 60)])
    writer.start()
    try:
        while writer.is_alive():
            result = stored(run.location)
            assert result.best_checkpoints[-1][1]["step"] <= result.metrics["step"]
            try:
                copy = result.checkpoint.to_directory(tmp_path / uuid.uuid4().hex)
            except FileNotFoundError as error:
                assert "num_to_keep" in str(error)  # noqa: PT017
            else:
                assert tree_of(copy).items() >= AWKWARD_TREE.items()
    finally:
        writer.join()
        run.close()
    assert "damaged" not in caplog.text


class Counting(MemoryFileSystem):
    """Counts the bytes that are written, and fails while `error` is set."""

    cachable, written, error = False, 0, None

    def pipe_file(self, path, value, **options):
        if self.error:
            raise self.error
        self.written += len(value)
        super().pipe_file(path, value, **options)


def test_logs_at_a_url_cost_linear_traffic_and_cover_every_checkpoint(memory):
    location, totals = Location.of(memory, Counting()), []
    run = opened(location, num_to_keep=1)
    for round_ in range(400):
        run.logs.add(round_, {"step": round_, "text": "x" * 2000})
        run.publish(location / f"c{round_}", Manifest(round_, 0, 1, {}, {}, []))
        totals.append(location.filesystem.written)
    assert totals[399] < 2.5 * totals[199]
    assert (location / "metrics-parts").children()
    assert steps(stored(location)) == list(range(400))
    resumed = opened(location)  # as after the driver's death
    resumed.logs.add(400, {"step": 400})
    resumed.close()
    assert len((location / "metrics.jsonl").read().splitlines()) == 401
    assert not (location / "metrics-parts").exists()


def test_a_manifest_that_fails_is_named_and_the_logs_catch_up(memory, source, caplog):
    location = Location.of(memory, Counting())
    run = opened(location, num_to_keep=1)
    publish(run, source, 0)
    location.filesystem.error = OSError(errno.EDQUOT, "Disk quota exceeded")
    run.logs.add(1, {"step": 1})
    with pytest.raises(comm.RankwiseError, match=r"save the checkpoint memory:.*/c1 .*quota") as e:
        run.publish(location / "c1", Manifest(1, 0, 1, {}, {}, []))
    assert (isinstance(e.value, OSError), e.value.errno) == (True, errno.EDQUOT)
    assert "cannot write the log" in caplog.text
    location.filesystem.error = None
    run.close()
    assert steps(stored(location)) == [0, 1]
    assert [metrics for _, metrics in stored(location).best_checkpoints] == [{"step": 0}]


def test_logs_that_cannot_be_made_only_warn(tmp_path, source, caplog):
    (tmp_path / "run/metrics.jsonl").mkdir(parents=True)
    (tmp_path / "run/tensorboard").touch()
    run = opened(Location.of(tmp_path / "run"))
    publish(run, source, 0)
    run.close()
    assert (len(run.logs.entries), len(stored(run.location).best_checkpoints)) == (1, 1)
    assert all(f"log {tmp_path}/run/{name}" in caplog.text for name in ("metrics", "tensorboard"))


def test_a_failed_save_that_is_caught_never_mixes_steps(fit, tmp_path, caplog):
    def work():
        (folder := tmp_path / f"scratch-{rank()}").mkdir()
        for step in range(4):
            (folder / f"{rank()}").write_text(json.dumps(step) + " " * 5000)
            checkpoint = train.Checkpoint.from_directory(folder)
            if rank() == 1 and step in (1, 2):
                limit_file_size(100)
                with pytest.raises(OSError, match=f"checkpoint {tmp_path}/run/checkpoint_0+{step}"):
                    train.report({"step": step}, checkpoint)
                limit_file_size()
                if step == 1:
                    continue  # at step 2 it tries again
            train.report({"step": step}, checkpoint)
        save_tree({"step": 4}, AWKWARD_TREE, checkpoint_upload_mode="ASYNC", sharded=False)

    result = fit(work)
    *sharded, last = [each for each, _ in result.best_checkpoints]
    assert [(load(each, "0"), load(each, "1")) for each in sharded] == [(0, 0), (2, 2), (3, 3)]
    assert tree_of(last.path) == AWKWARD_TREE
    assert len(list(tmp_path.glob("run/checkpoint*"))) == 4
    assert "rank 1 could not save" in caplog.text


def test_a_slow_callback_does_not_let_checkpoints_pile_up(fit, tmp_path):
    def on_disk():
        return len(list(tmp_path.glob("run/checkpoint*")))

    class Slow(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            if metrics[0]["step"] == 0:
                eventually(lambda: on_disk() >= 5)
                time.sleep(0.5)
            counts.append(on_disk())

    def work():
        for step in range(40):
            save({"step": step}, {"step": step})

    counts = []
    result = fit(work, 1, callbacks=[Slow()], checkpoint_config=train.CheckpointConfig(1))
    assert (max(counts), on_disk(), steps(result)) == (5, 1, list(range(40)))
    assert Path(result.checkpoint.path, "step").read_text() == "39"


def test_a_rank_is_not_blamed_for_waiting_for_the_driver():
    waiting, released = (
        TrainStatus(True, 900, ""),
        TrainStatus(True, 0, "", seconds_since_blocked=2),
    )
    assert find_stall({0: waiting, 1: released}, {}, [], 0).seconds == 2
