"""Credentials, quotas and refusals: what passes is waited out, and the rest is explained."""

import datetime
import json
import os
import shutil
import subprocess
import sys
import threading
import types

import pytest

import input_pipeline as ip
from input_pipeline._src.storage import retries
from tests.support.data import id_documents, write, write_shards
from tests.support.fake_gcs import FakeGcs
from tests.support.hosts import ROOT, outcome
from tests.support.loading import documents_of, iterator, load, take

IDS = id_documents(50)
ISOLATED = ["unshare", "--net", "sh", "-c", 'ip link set lo up && "$@"', "sh"]


@pytest.fixture
def no_pauses(monkeypatch):
    """Notes the pauses between attempts, and makes none."""
    pauses = []
    pause_after = retries.Backoff.pause_after

    def note(backoff, error):
        pause = pause_after(backoff, error)
        pauses.append(pause)
        return pause and 0

    monkeypatch.setattr(retries.Backoff, "pause_after", note)
    return pauses


@pytest.mark.parametrize(
    "faults",
    [[{"status": 499, "times": 3}], [{"status": 503, "times": 4}, {"status": 401, "times": 1}]],
    ids=["499", "a 401 after four 503s"],
)
def test_a_passing_fault_is_retried(bucket, gcs, no_pauses, faults):
    write(bucket[0] / "a.jsonl", IDS)
    train = iterator(bucket[1])
    gcs.set_faults(*faults)
    assert sorted(documents_of(take(train))) == IDS
    assert len(no_pauses) == sum(fault["times"] for fault in faults)


@pytest.mark.parametrize(
    ("status", "reason", "cure"),
    [
        (
            403,
            "Request is prohibited by organization's policy. vpcServiceControls: x1",
            "perimeter",
        ),
        (400, "Bucket is a requester pays bucket but no user project provided.", "REQUESTER_PAYS"),
        (403, "The billing account for the owning project is disabled", "forbidden"),
    ],
)
def test_a_refusal_has_the_servers_reason_and_its_cure(bucket, gcs, status, reason, cure):
    write(bucket[0] / "a.jsonl", IDS)
    gcs.set_faults({"status": status, "message": reason})
    with pytest.raises(ip.DataError, match=cure) as error:
        iterator(bucket[1])
    assert reason in str(error.value)


def test_a_fault_of_array_records_own_client_is_not_blamed_on_the_file(bucket, gcs, monkeypatch):
    write(bucket[0] / "a.array_record", IDS)
    monkeypatch.setenv("CLOUD_STORAGE_EMULATOR_ENDPOINT", f"{gcs.url}/as/library")
    gcs.set_faults({"status": 403, "match": "^library ", "message": "No role"})
    with pytest.raises(ip.DataError, match="own client.*No role") as error:
        load(bucket[1])
    assert "damaged" not in str(error.value)


@pytest.fixture
def repository(gcs, bucket):
    name = f"owner/{bucket[0].name}"
    folder = gcs.root / "hub" / name / ("a" * 40)
    write_shards(folder / "train", "jsonl", IDS, 25)
    return name, folder


def test_reading_from_the_hub_makes_no_call_of_its_api(repository, gcs):
    train = iterator(dataset_type="hf", hf_path=repository[0])
    gcs.set_faults({"status": 400, "match": "/api/"})
    assert sorted(documents_of(take(train))) == IDS
    assert {entry["kind"] for entry in gcs.take_log()} == {"media"}


def test_a_listing_waits_as_long_as_the_hub_asks(repository, gcs, no_pauses, caplog):
    limit = {"RateLimit": '"api";r=0;t=120'}
    gcs.set_faults({"status": 429, "match": "/api/", "times": 1, "headers": limit})
    assert sorted(documents_of(load(dataset_type="hf", hf_path=repository[0]))) == IDS
    assert no_pauses == [120]


def test_a_gated_or_misspelt_data_set_is_called_so(repository):
    name, folder = repository
    (folder / ".gated").write_text("hf_secret")
    with pytest.raises(ip.DataError, match="gated. Accept its terms"):
        iterator(dataset_type="hf", hf_path=name)
    with pytest.raises(ip.DataError, match="nothing of that name"):
        iterator(dataset_type="hf", hf_path=f"{name}s")


class MetadataServer:
    """Stands in for google-auth's transport, and answers as a VM's metadata server does."""

    def __init__(self):
        self.is_up = True
        self.lifetime_s = 3600
        self.failures_left = 0  # before it comes up

    def __call__(self, url, *arguments, **options):
        from google.auth.exceptions import TransportError

        self.failures_left -= 1
        if not self.is_up or self.failures_left >= 0:
            raise TransportError("The metadata server does not answer")
        body = {"email": "a@b.test", "scopes": [], "access_token": "sesame"}
        body["expires_in"] = self.lifetime_s
        headers = {"metadata-flavor": "Google", "content-type": "application/json"}
        return types.SimpleNamespace(status=200, headers=headers, data=json.dumps(body).encode())


def _credentials(root):
    """Runs where nothing but loopback can be reached, and lets gcsfs look for credentials."""
    server = FakeGcs(root)
    os.environ.update(server.environment(), HOME=root, CLOUDSDK_CONFIG=root)
    options = json.dumps({"endpoint_url": server.url})
    os.environ.update(FSSPEC_GCS=options, FSSPEC_GS=options)
    del os.environ["NO_GCE_CHECK"]
    import fsspec
    import google.auth._exponential_backoff
    import google.auth.transport.requests

    fsspec.config.conf.clear()
    fsspec.config.set_conf_env(fsspec.config.conf)
    metadata = MetadataServer()
    google.auth.transport.requests.Request.__call__ = metadata
    google.auth._exponential_backoff.time = types.SimpleNamespace(sleep=lambda seconds: None)
    import gcsfs.core

    gcsfs.core.GCSFileSystem.on_google = False  # It would ask a name server.
    retries.UNAUTHORIZED_PAUSES_S = (0.01,) * 4
    server.set_faults({"status": 401, "match": "^(?!.* with credentials$)"})

    def expire_in(train, seconds):
        credentials = train._stream._storage.filesystem("gs://data").credentials.credentials
        now = datetime.datetime.now(datetime.UTC).replace(tzinfo=None)
        credentials.expiry = now + datetime.timedelta(seconds=seconds)

    found = {}
    metadata.is_up = False
    found["none"] = outcome(lambda: load("gs://data/*"))
    metadata.is_up = True
    metadata.failures_left = 5
    found["late"] = len(documents_of(load("gs://data/*")))

    train = iterator("gs://data/*")
    expire_in(train, 100)
    metadata.is_up = False
    found["down before the token expires"] = len(documents_of(take(train)))

    metadata.is_up = True
    train = iterator("gs://data/*")
    expire_in(train, -1)
    metadata.is_up = False
    threading.Timer(1, setattr, [metadata, "is_up", True]).start()
    found["down after that"] = len(documents_of(take(train)))
    server.close()
    return found


@pytest.mark.processes
@pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.call([*ISOLATED, "true"]) != 0,
    reason="it needs `unshare`, to keep google-auth from any real metadata server",
)
def test_credentials_are_looked_for_again_and_an_outage_is_waited_out(tmp_path):
    write(tmp_path / "data" / "a.jsonl", IDS)
    command = [*ISOLATED, sys.executable, "-m", __name__, str(tmp_path)]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=240)
    found = json.loads(output.stdout.splitlines()[-1])
    kind, message = found.pop("none")
    assert kind == "DataError" and "No Google credentials were found" in message
    assert found == {"late": 50, "down before the token expires": 50, "down after that": 50}


if __name__ == "__main__":
    print(json.dumps(_credentials(sys.argv[1])))
