import os

import pytest

from tests.runtime.harness import JOB_VARIABLES, Job
from tests.runtime.metadata import MetadataService


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch):
    for name in list(os.environ):
        if name.startswith(JOB_VARIABLES):
            monkeypatch.delenv(name)


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    job.clean_up()


@pytest.fixture
def metadata(monkeypatch):
    """A mock of every cloud's metadata service, at which this process and its children are pointed."""
    with MetadataService() as service:
        monkeypatch.setenv("GCE_METADATA_HOST", service.address)
        monkeypatch.setenv("GCE_METADATA_IP", service.address)
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://{service.address}/")
        monkeypatch.setenv("MUSTER_AZURE_METADATA_ENDPOINT", service.address)
        yield service
