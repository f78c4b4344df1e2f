import pytest

from tests.runtime.forking import ForkServer
from tests.runtime.harness import child_environment
from tests.runtime.trainers.training import ENVIRONMENTS, SIZES, Training
from tests.support.needs import framework_python

QUIET = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
IMPORTS = {
    "torch": "import lightning, torch._dynamo; from transformers import GPT2LMHeadModel, Trainer",
    "old": "import lightning; from transformers import GPT2LMHeadModel, Trainer",
    "tensorflow": "import keras, tensorflow",
}


@pytest.fixture(scope="session")
def fork_server():
    servers = {}

    def server(name):
        if name not in servers:
            servers[name] = ForkServer(child_environment(QUIET), [framework_python(name)], IMPORTS[name])
        return servers[name]

    yield server
    for each in servers.values():
        each.close()


@pytest.fixture
def training(job, fork_server):
    def make(trainer, size=None, **options):
        job.popen = fork_server(ENVIRONMENTS[trainer]).popen
        return Training(job, trainer, size or SIZES[trainer], options)

    return make
