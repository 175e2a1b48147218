"""``extract`` on an S3 server, an HTTP server and a Dask cluster, which the tests start on 127.0.0.1."""

import json
import os
import shutil
import socket
import subprocess
import threading
import time
import traceback
from contextlib import ExitStack, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pandas as pd
import pytest

import torchsig
from tests.storage_support import make_class_images, write_directory, write_tar
from tests.support import HOLDOUT_FLAGS, MOMENT_FLAGS, extract_grid_means, read_directory_files, run_command
from torchsig import InputError
from torchsig.data.feature_files import read_features
from torchsig.data.loading import loader

HOST = "127.0.0.1"
CREDENTIALS = {"key": "dummy-key", "secret": "dummy-secret"}
STARTUP_TIMEOUT_SECONDS = 120
IMAGES = make_class_images()


def find_free_ports(port_count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(port_count)]
        return [server_socket.getsockname()[1] for server_socket in sockets]


def wait_until_writable(file_system, process):
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(Exception):
            file_system.makedirs("bucket", exist_ok=True)
            file_system.pipe_file("bucket/ready", b"ready")
            return
        time.sleep(0.25)
    pytest.fail(f"weed did not accept a write. Its exit status is {process.returncode}.")


@pytest.fixture(scope="module", autouse=True)
def s3_server_process(tmp_path_factory):
    """A SeaweedFS server, which is the endpoint of every ``s3://`` URL, or None if it is not installed.

    The server delays writes during a fixed warm-up of 15 s, so it starts before the tests that do not use it.
    """
    if shutil.which("weed") is None:
        yield None
        return
    directory = tmp_path_factory.mktemp("seaweedfs")
    access_keys = {"accessKey": CREDENTIALS["key"], "secretKey": CREDENTIALS["secret"]}
    identity = {"name": "test", "credentials": [access_keys], "actions": ["Admin", "Read", "Write", "List"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flag_names = [
        f"{server}.port{suffix}" for server in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")
    ]
    ports = dict(zip(flag_names, find_free_ports(len(flag_names)), strict=True))
    command = ["weed", "server", "-s3", f"-ip={HOST}", f"-ip.bind={HOST}", "-dir=.", "-s3.config=s3.json"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=1024", "-volume.max=32"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-volume.minFreeSpace=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (
        pytest.MonkeyPatch.context() as patch,
        (directory / "weed.log").open("wb") as log,
        subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as process,
    ):
        try:
            patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            patch.setitem(
                fsspec.config.conf, "s3", {"endpoint_url": f"http://{HOST}:{ports['s3.port']}", **CREDENTIALS}
            )
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def s3_file_system(s3_server_process):
    """The file system of the server, with the bucket ``bucket``."""
    if s3_server_process is None:
        pytest.skip("requires SeaweedFS's `weed` on PATH: micromamba create -p DIR -c conda-forge seaweedfs")
    file_system = fsspec.filesystem("s3")
    wait_until_writable(file_system, s3_server_process)
    return file_system


@pytest.fixture
def http_address():
    """The host and port of a server of the working directory."""
    handler_class = type("QuietHandler", (SimpleHTTPRequestHandler,), {"log_message": lambda *_: None})
    with ThreadingHTTPServer((HOST, 0), partial(handler_class, directory=Path.cwd())) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield f"{HOST}:{server.server_port}"
        server.shutdown()


def test_outputs_and_messages_contain_no_credentials(http_address, capsys):
    write_directory("images", IMAGES)
    write_tar("a.tar", IMAGES)

    def format_url(name):
        return f"http://user:SECRET@{http_address}/{name}?token=SECRET"

    urls = [format_url(f"images/{name}") for name in [*IMAGES, "absent.png"]]
    rows = extract_grid_means(urls, "out/features.csv", skip_unreadable=True)
    assert rows.image.tolist() == [f"http://{http_address}/images/{name}" for name in IMAGES]
    run_command("fit", MOMENT_FLAGS, HOLDOUT_FLAGS, root=format_url("a.tar"), run_directory="out/run")
    messages = list(capsys.readouterr())
    for root, output in [
        (format_url("absent.zip"), None),
        (format_url("absent.csv"), None),
        ("a.tar", format_url("f")),
    ]:
        with pytest.raises(InputError) as error_info:
            extract_grid_means(root, output)
        messages += traceback.format_exception(error_info.value, limit=0)
    assert "SECRET" not in "".join(messages)
    assert not [name for name, content in read_directory_files("out").items() if b"SECRET" in content]


def test_dask_cluster_with_terminated_worker_matches_in_memory_run(monkeypatch):
    dask = pytest.importorskip("dask")
    distributed = pytest.importorskip("distributed")
    # A fork server imports torch once, where each of the three spawned workers would import it.
    monkeypatch.setitem(dask.config.config["distributed"]["worker"], "multiprocessing-method", "forkserver")
    distributed.utils.get_mp_context().set_forkserver_preload(["distributed", "torchsig.data.extraction.runners"])
    marker_path = Path("exited").absolute()
    test_process_id = os.getpid()

    class ExitingDescriptor(torchsig.MomentDescriptor):
        """Terminates the first worker process that calls it."""

        def describe(self, *arguments):
            if os.getpid() != test_process_id:
                with suppress(FileExistsError):
                    marker_path.touch(exist_ok=False)
                    os._exit(1)
            return super().describe(*arguments)

    for index in range(3):
        write_tar(f"shards/{index}.tar", make_class_images(seed=index))
    options = {"descriptor": ExitingDescriptor(2, 1), "image_size": 16, "accelerator": "cpu"}
    cluster_options = {"n_workers": 2, "threads_per_worker": 1, "host": HOST, "dashboard_address": None}
    with (
        distributed.LocalCluster(**cluster_options, scheduler_kwargs={"dashboard_address": f"{HOST}:0"}) as cluster,
        distributed.Client(cluster) as client,
    ):
        torchsig.extract("shards/*.tar", output="features/", executor=client.get_executor(), **options)
    assert marker_path.exists()
    expected = torchsig.extract("shards/*.tar", **options).set_index("image")
    pd.testing.assert_frame_equal(read_features("features"), expected, atol=1e-5)


@pytest.mark.parametrize("source_kind", ["objects", "shards"])
def test_s3_dataset_matches_local_run_and_is_updated(source_kind, s3_file_system, monkeypatch, capsys):
    # The workers are forked after the parent has connected.
    monkeypatch.setattr(loader, "MIN_PARALLEL_IMAGES", 2)
    root, output = f"s3://bucket/{source_kind}", f"s3://bucket/{source_kind}-features/"
    for images in (IMAGES, IMAGES | {"dark/0.png": IMAGES["light/0.png"]}):
        if source_kind == "objects":
            write_directory("images", images)
        else:
            write_tar("images/0.tar", images)
        for name, content in read_directory_files("images").items():
            s3_file_system.pipe_file(f"{root}/{name}", content)
        for shard_index in range(2):
            extract_grid_means(root, output, num_shards=2, shard_index=shard_index, num_workers=2, batch_size=2)
        expected = extract_grid_means("images", None).set_index("image")
        pd.testing.assert_frame_equal(read_features(output), expected)
        # Without `filesystem`, pandas uses Arrow's S3 client, which ignores the endpoint of fsspec and contacts AWS.
        pandas_rows = pd.read_parquet(output.removeprefix("s3://"), filesystem=s3_file_system)
        pd.testing.assert_frame_equal(pandas_rows.set_index("image").sort_index(), expected)
    assert "Moved the earlier rows of 1 image" in capsys.readouterr().out


def test_s3_file_is_backed_up_unless_identical(s3_file_system):
    root = write_directory("images", IMAGES)
    tables = [extract_grid_means(root, "s3://bucket/out/f.csv", repeat_count) for repeat_count in (1, 2, 2)]
    s3_file_system.invalidate_cache()
    names = [Path(path).name for path in s3_file_system.find("bucket/out")]
    assert names == ["f.csv", "f.csv.json", "f.previous-1.csv", "f.previous-1.csv.json"]
    pd.testing.assert_frame_equal(read_features("s3://bucket/out/f.previous-1.csv"), tables[0].set_index("image"))
    pd.testing.assert_frame_equal(read_features("s3://bucket/out/f.csv"), tables[2].set_index("image"))
