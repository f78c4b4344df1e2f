import pytest

from tests.lab.cluster import laboratory, missing
from tests.support.kubernetes import KubernetesCluster
from tests.support.waiting import wait_until


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """Two real kubelets, each with two GPUs that are only numbers."""
    if lacking := missing():
        pytest.skip(f"needs {lacking}")
    with laboratory(tmp_path_factory.mktemp("lab"), nodes=2, gpus=2) as lab:
        yield lab


@pytest.fixture(scope="session")
def _joined(lab, tmp_path_factory):
    with KubernetesCluster(tmp_path_factory.mktemp("muster"), lab) as cluster:
        yield cluster.join()


@pytest.fixture
def cluster(_joined):
    """Muster, and an agent with only the rights in deploy/kubernetes. It must clean up after every test."""
    _joined.grant()
    yield _joined
    print(_joined.output("agent")[-3000:])
    _joined.cancel_everything()
    wait_until(lambda: not _joined.leftovers(), "Secrets, finalizers and running pods to go")
    assert "Traceback" not in _joined.output("up") + _joined.output("agent")
