"""Runs on an S3 server on loopback, through both clients that users have."""

import os

import pytest

from rankwise import train
from testkit import processes
from testkit.training import AWKWARD_TREE, load, rank, save, save_tree, tree_of

pytestmark = pytest.mark.heavy

# It refuses to copy, as S3 does past 5 GiB.
SERVER = """
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    moto = DomainDispatcherApplication(create_backend_app)

    def app(request, respond):
        if "HTTP_X_AMZ_COPY_SOURCE" in request:
            respond("400 Bad Request", [])
            return [b""]
        return moto(request, respond)

    server = make_server("127.0.0.1", 0, app, threaded=True)
    print(server.server_port, flush=True)
    server.serve_forever()
"""


@pytest.fixture(scope="module")
def clients():
    with pytest.MonkeyPatch.context() as patch, open(os.devnull, "w") as null:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        with processes.started(processes.python(SERVER), stderr=null) as server:
            import s3fs
            from pyarrow import fs

            url, region = f"http://127.0.0.1:{int(server.stdout.readline())}", "us-east-1"
            arrow = fs.S3FileSystem(
                access_key="test",
                secret_key="test",
                region=region,
                endpoint_override=url,
                allow_bucket_creation=True,
            )
            arrow.create_dir("bucket")
            fsspecs = s3fs.S3FileSystem(
                key="test", secret="test", endpoint_url=url, client_kwargs={"region_name": region}
            )
            yield {"pyarrow": arrow, "s3fs": fsspecs}


@pytest.mark.timeout(400)
@pytest.mark.parametrize("client", ["pyarrow", "s3fs"])
def test_a_run_saves_prunes_and_resumes_with_no_copy(fit, clients, client, tmp_path):
    large = {"large": (0o644, bytes(range(256)) * 50_000)}

    def work():
        start = load(train.get_checkpoint(), f"ranks/{rank()}", 0)
        for step in (start + 1, start + 2):
            save({"step": step}, {f"ranks/{rank()}": step}, checkpoint_dir_name="c[0]*")
        if start:
            save_tree({"step": 5}, large if rank() else AWKWARD_TREE)
        return start

    bystander = f"bucket/{client}/run1/kept"
    clients["s3fs"].pipe_file(bystander, b"kept")
    options = {"storage_path": f"bucket/{client}", "storage_filesystem": clients[client]}
    for start in (0, 2):
        result = fit(work, name="run[1]", checkpoint_config=train.CheckpointConfig(1), **options)
        assert result.return_values == [start] * 2
    for name, reader in clients.items():
        stored = train.Result.from_path(f"bucket/{client}/run[1]", reader)
        assert [metrics["step"] for metrics in stored.metrics_history] == [1, 2, 3, 4, 5]
        assert len(stored.best_checkpoints) == 1
        assert tree_of(stored.checkpoint.to_directory(tmp_path / name)) == AWKWARD_TREE | large
    clients["s3fs"].invalidate_cache()
    keys = clients["s3fs"].find(f"bucket/{client}")
    assert bystander in keys
    assert not [key for key in keys if "c[0]" in key or "/.rankwise" in key]
