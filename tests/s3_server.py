"""A real S3 server on loopback: SeaweedFS, from conda-forge."""

import contextlib
import json
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import pyarrow.fs as pafs
import pytest

ACCESS_KEY = "TESTACCESSKEY"
SECRET_KEY = "made-up/secret+key"
BUCKET = "bucket"


@dataclass
class S3Server:
    endpoint: str

    def filesystem(self, secret_key=SECRET_KEY, **options):
        return pafs.S3FileSystem(
            access_key=ACCESS_KEY,
            secret_key=secret_key,
            endpoint_override=self.endpoint,
            scheme="http",
            region="us-east-1",
            **options,
        )

    def uri(self, path, secret_key=SECRET_KEY):
        query = f"endpoint_override={self.endpoint}&scheme=http&region=us-east-1"
        return f"s3://{ACCESS_KEY}:{quote(secret_key, safe='')}@{BUCKET}/{path}?{query}"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for one in sockets:
            one.bind(("127.0.0.1", 0))
        return [one.getsockname()[1] for one in sockets]


@contextlib.contextmanager
def running(folder):
    """A server with one empty bucket, whose data lies in `folder`."""
    weed = shutil.which("weed")
    if weed is None:
        pytest.skip("needs `weed` on PATH: SeaweedFS, from conda-forge")
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = ["master", "volume", "filer", "s3"]
    flags = [f"{service}.port{kind}" for service in services for kind in ("", ".grpc")]
    ports = dict(zip(flags, free_ports(len(flags)), strict=True))
    settings = {
        **ports,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.ip.bind": "127.0.0.1",
        "s3.port.iceberg": 0,
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "filer.localSocket": "filer.sock",
        "dir": folder,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 32,
        "volume.minFreeSpace": 0,
    }
    command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in settings.items())]
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        server = S3Server(f"127.0.0.1:{ports['s3.port']}")
        deadline = time.monotonic() + 90
        while not _accepts_writes(server):
            alive = process.poll() is None and time.monotonic() < deadline
            assert alive, (folder / "log").read_text()
            time.sleep(0.2)
        yield server
    finally:
        process.kill()
        process.wait()
        for service in services:  # no flag moves these
            port = ports[f"{service}.port.grpc"]
            Path(f"/tmp/seaweedfs-{service}-grpc-{port}.sock").unlink(missing_ok=True)


def _accepts_writes(server):
    once = pafs.AwsStandardS3RetryStrategy(max_attempts=1)
    filesystem = server.filesystem(allow_bucket_creation=True, retry_strategy=once)
    try:
        filesystem.create_dir(BUCKET)
        with filesystem.open_output_stream(f"{BUCKET}/ready") as file:
            file.write(b"yes")
    except OSError:
        return False
    return True
