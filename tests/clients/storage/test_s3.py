"""Saving, loading and converting through s3fs, against an S3 server that runs on this machine."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
from pathlib import Path

import boto3
import fsspec.config
import pytest
import torch
from torch import nn

from anyshard import ShardedModel, ShardingError
from anyshard.formats import sink, uploading
from anyshard.formats.detect import Hints, open_checkpoint
from anyshard.formats.storage import as_location
from formats.samples import DATA, Sample, assert_same_tensors, cli, flat_tensors, report
from ranks import from_all, rank, run_on_ranks

SMALLEST_PART = 5 << 20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    command = [sys.executable, Path(__file__).with_name("server.py"), folder]
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.upper().startswith("AWS_") or "PROXY" in name.upper()]:
            patch.delenv(name)
        for name, value in {
            **{"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "DEFAULT_REGION": "us-east-1"},
            **{"EC2_METADATA_DISABLED": "true", "CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull},
            "MAX_ATTEMPTS": "1",
        }.items():
            patch.setenv(f"AWS_{name}", value)
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            try:
                endpoint = f"http://127.0.0.1:{int(process.stdout.readline())}"
                patch.setenv("AWS_ENDPOINT_URL", endpoint)
                patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint, "default_block_size": SMALLEST_PART})
                yield folder, endpoint
            finally:
                process.kill()


class Bucket:
    def __init__(self, folder, endpoint):
        self.folder, self.endpoint, self.name = folder, endpoint, f"b{secrets.token_hex(4)}"
        self.url = f"s3://{self.name}/run é 1"
        self.client().create_bucket(Bucket=self.name)
        self.requests()

    def client(self):
        return boto3.client("s3", endpoint_url=self.endpoint)

    def put(self, folder):
        client = self.client()
        for path in (path for path in folder.rglob("*") if path.is_file()):
            client.put_object(Bucket=self.name, Key=f"run é 1/{path.relative_to(folder)}", Body=path.read_bytes())

    def keys(self):
        return sorted(each["Key"] for each in self.client().list_objects_v2(Bucket=self.name).get("Contents", []))

    def unfinished(self):
        return self.client().list_multipart_uploads(Bucket=self.name).get("Uploads", [])

    def requests(self):
        """Those since the last call."""
        lines = (self.folder / "requests").read_text().splitlines()
        (self.folder / "requests").write_text("")
        return list(map(json.loads, lines))

    @contextlib.contextmanager
    def failing(self, pattern):
        (self.folder / "fault").write_text(pattern)
        try:
            yield
        finally:
            (self.folder / "fault").unlink()


@pytest.fixture
def bucket(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield Bucket(*server)
    assert not list(tmp_path.glob("s3*"))


def filled(value):
    """Each of two ranks has 12 MiB with the momentum, which is three parts of an upload."""
    model = ShardedModel(nn.Linear(1536, 2048, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.5)
    for parameter in model.parameters():
        parameter.data.fill_(value)
        optimizer.state[parameter]["momentum_buffer"] = parameter.detach().clone()
    return model, optimizer


def save(url, value, blocking=True):
    model, optimizer = filled(value)
    try:
        future = model.save(url, optimizer=optimizer, extra=value, blocking=blocking)
        return future and future.result()
    except ShardingError as error:
        return str(error)


def value_in(url):
    contents = open_checkpoint(as_location(url), Hints())
    tensors = flat_tensors(contents).values()
    assert len(tensors) == 2 and all((tensor == contents.extras[0]).all() for tensor in tensors)
    return contents.extras[0]


def load(url):
    model, optimizer = filled(0)
    value = model.load(url, optimizer=optimizer)
    assert all(
        (p == value).all() and (optimizer.state[p]["momentum_buffer"] == value).all() for p in model.parameters()
    )
    built = ShardedModel(nn.Linear(1536, 2048, bias=False, device="meta"), init=url)
    assert all((parameter == value).all() for parameter in built.parameters())
    return from_all(value)[0]


@pytest.mark.core
def test_a_save_replaces_another_with_no_rename_and_ranks_read_only_their_ranges(bucket):
    for value in (1, 2):
        assert run_on_ranks(2, save, bucket.url, value, blocking=value == 1) == [None, None]
    assert len(bucket.keys()) == 3 and not any(source for _, _, source in bucket.requests())
    assert run_on_ranks(3, load, bucket.url) == [2, 2, 2]
    ranges = [span for request, span, _ in bucket.requests() if request.startswith("GET") and "safetensors" in request]
    fetched = sum(
        int(last) + 1 - int(first) for first, last in (span.removeprefix("bytes=").split("-") for span in ranges)
    )
    assert 36 << 20 <= fetched < 48 << 20  # weights and momentum for load, weights for init


@pytest.mark.parametrize(
    "fault",
    [
        r"PUT .*rank1\.safetensors.*partNumber=2",
        r"POST .*rank0\.safetensors.*uploadId",
        r"POST .*/anyshard\.json\?.*uploadId",
    ],
    ids=["a part", "the end of a file", "the manifest"],
)
def test_an_upload_that_fails_does_so_on_every_rank_and_keeps_the_old_save(bucket, fault):
    run_on_ranks(2, save, bucket.url, 1)
    with bucket.failing(fault):
        assert all("The quota is used up" in message for message in run_on_ranks(2, save, bucket.url, 2))
    assert value_in(bucket.url) == 1 and not bucket.unfinished()
    run_on_ranks(2, save, bucket.url, 3)
    assert value_in(bucket.url) == 3 and len(bucket.keys()) == 3


def test_parts_grow_until_a_file_fits_in_as_many_as_the_store_takes(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(uploading, "_MAX_PARTS", 1)
    torch.save({"weight": torch.randn(6 << 20)}, tmp_path / "model.pt")
    with bucket.failing("partNumber=3"):  # one more is for the headers
        assert run_on_ranks(2, save, bucket.url, 1) == [None, None]
        for kind in ("anyshard", "safetensors", "pt", "dcp"):
            cli("convert", tmp_path / "model.pt", f"{bucket.url} {kind}", "--to", kind)
    assert value_in(bucket.url) == 1


@pytest.mark.core
def test_a_file_too_large_for_the_store_is_refused_before_any_data(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(uploading, "_MAX_PARTS", 1)
    monkeypatch.setattr("s3fs.core.S3File.part_max", SMALLEST_PART)
    torch.save({"weight": torch.zeros(2 << 20)}, tmp_path / "model.pt")
    assert all("this store takes about" in message for message in run_on_ranks(2, save, bucket.url, 1))
    assert "this store takes about" in cli("convert", tmp_path / "model.pt", f"{bucket.url}.safetensors", status=2)
    uploads = [request for request, _, _ in bucket.requests() if request.startswith(("PUT", "POST"))]
    assert all(".partial?" in request for request in uploads) and not bucket.keys() and not bucket.unfinished()


def test_a_manifest_that_cannot_be_read_costs_no_file(bucket):
    run_on_ranks(2, save, bucket.url, 1)
    with bucket.failing(r"(GET|HEAD|POST) .*/anyshard\.json"):
        assert all(run_on_ranks(2, save, bucket.url, 2))
    assert value_in(bucket.url) == 1


def save_and_die(url):
    write = sink.Sink.write

    def write_or_die(self, data):
        write(self, data)
        if rank() == 1 and self.position > 2 * SMALLEST_PART:
            os.kill(os.getpid(), signal.SIGKILL)

    sink.Sink.write = write_or_die
    save(url, 2)


def test_a_rank_that_dies_in_its_upload_leaves_the_old_save(bucket):
    run_on_ranks(2, save, bucket.url, 1)
    with pytest.raises(pytest.fail.Exception, match="rank 1 of 2: died"):
        run_on_ranks(2, save_and_die, bucket.url)
    assert bucket.unfinished() and value_in(bucket.url) == 1


@pytest.mark.parametrize("name", ["deepspeed_zero3_w2", "trainer_fsdp2_sharded_w2", "dcp_zstd_w2"])
def test_other_formats_are_read_in_a_few_requests_a_file(bucket, name):
    bucket.put(Sample(name).folder)
    bucket.requests()
    contents = open_checkpoint(as_location(bucket.url), Hints())
    assert_same_tensors(flat_tensors(contents), Sample(name).expected)
    assert len(bucket.requests()) < 5 * len(contents.files)


def test_version_1_opens(bucket):
    bucket.put(DATA / "version1")
    assert report("diff", f"{bucket.url}/anyshard.json", DATA / "version1")["same"]


@pytest.mark.core
@pytest.mark.parametrize("kind", ["anyshard", "safetensors", "pt", "hf", "dcp"])
def test_an_output_appears_whole_or_not_at_all(bucket, tmp_path, kind):
    torch.save({"weight": torch.randn(6 << 20)}, tmp_path / "model.pt")
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "net.py").write_text("import torch\ndef build(): return torch.nn.PReLU(6 << 20)")
    options = ("--to", kind, *(("--model", f"{tmp_path / 'net.py'}:build") if kind == "hf" else ()))
    with bucket.failing("partNumber=2"):
        assert "The quota is used up" in cli("convert", tmp_path, bucket.url, *options, status=2)
    assert not bucket.keys() and not bucket.unfinished()
    cli("convert", tmp_path, bucket.url, *options)
    assert report("diff", bucket.url, tmp_path)["same"]


def test_a_wrong_address_is_a_clear_error(bucket, monkeypatch):
    sample = Sample("dcp_zstd_w2").folder
    assert "does not exist" in cli("inspect", bucket.url, status=2)
    assert "cannot be written" in cli("convert", sample, "s3://no-such-bucket/run", status=2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": f"http://127.0.0.1:{closed.getsockname()[1]}"})
        monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
        assert "cannot be read" in cli("inspect", bucket.url, status=2)
