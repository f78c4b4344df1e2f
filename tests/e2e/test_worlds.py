"""However a script is started, its replicas train as one world or not at all."""

import re

import pytest

from tests.support.needs import framework_python, program
from tests.support.projects import make

LIGHTNING = """
import os, sys, torch, lightning as L

class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros(1))
    def training_step(self, batch, index):
        return -(self.slope * batch).mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

class Quiet(L.Trainer):
    def __init__(self, **given):
        super().__init__(accelerator="cpu", max_steps=1, barebones=True, **given)

def fit(trainer):
    trainer.fit(model := Line(), torch.utils.data.DataLoader(torch.arange(float(trainer.world_size))))
    sys.stdout.write(f"rank {trainer.global_rank} of {trainer.world_size} learned {model.slope.item()}\\n")
"""
TRAINER = """
import sys, torch, transformers

class Line(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).mean()}

arguments = transformers.TrainingArguments("out", max_steps=1, report_to=[], save_strategy="no")
transformers.Trainer(Line(1, 1), arguments, train_dataset=[{"x": torch.ones(1)}] * 4).train()
sys.stdout.write(f"rank {arguments.process_index} of {arguments.world_size} learned 0\\n")
"""
RANKS = "import os, sys; sys.stdout.write('rank {RANK} of {WORLD_SIZE} learned 0\\n'.format(**os.environ))"
ENVIRONMENTS = ["torch", pytest.param("old", marks=pytest.mark.thorough)]


@pytest.fixture
def run(cluster, tmp_path):
    def run(flags, command, script, environment="torch"):
        make(tmp_path, {"train.py": script})
        venv = framework_python(environment).parents[1]
        return cluster.cli("run", "--venv", venv, *flags.split(), command, cwd=tmp_path, timeout=280)

    return run


def learned(result):
    assert result.returncode == 0, result.stdout + result.stderr
    found = re.findall(r"rank (\d) of (\d) learned ([0-9.]+)", result.stdout)
    return sorted((int(rank), int(size), float(value)) for rank, size, value in found)


def test_torchrun_forms_one_world_with_no_framework_named(run):
    result = run("-n 2 --gpus 2", "torchrun train.py", RANKS)
    assert learned(result) == [(rank, 4, 0) for rank in range(4)]
    assert "Using --framework pytorch, since the command runs torchrun." in result.stderr


def test_lightning_starts_a_process_for_each_gpu_of_a_lone_replica(run):
    result = run("--gpus 2 --framework pytorch", "python train.py", LIGHTNING + "fit(Quiet(devices=2))")
    assert learned(result) == [(0, 2, 0.5), (1, 2, 0.5)]


@pytest.mark.parametrize("environment", ENVIRONMENTS)
def test_a_subclass_of_lightnings_trainer_spans_every_gpu_of_every_replica(run, environment):
    result = run("-n 2 --gpus 2", "python train.py", LIGHTNING + "fit(Quiet(devices=2))", environment)
    assert learned(result) == [(rank, 4, 1.5) for rank in range(4)]


@pytest.mark.thorough
@pytest.mark.parametrize("environment", ENVIRONMENTS)
@pytest.mark.parametrize("launcher", ["python", "torchrun"])
def test_a_config_that_says_one_node_is_corrected_but_a_later_trainer_may_be_alone(
    run, launcher, environment
):
    script = "for fold in range(2): fit(Quiet(devices=1, num_nodes=1))\n"
    script += "print('later', Quiet(devices=1, num_nodes=1).world_size)"
    result = run("-n 2", f"{launcher} train.py", LIGHTNING + script, environment)
    assert learned(result) == [(0, 2, 0.5), (0, 2, 0.5), (1, 2, 0.5), (1, 2, 0.5)]
    assert result.stdout.count("later 1") == 2


@pytest.mark.thorough
@pytest.mark.parametrize("environment", ENVIRONMENTS)
def test_fabric_spans_the_replicas(run, environment):
    script = "fabric = L.Fabric(accelerator='cpu', devices=1)\nfabric.launch()\n"
    script += "mean = fabric.all_reduce(torch.tensor(float(fabric.global_rank))).item()\n"
    script += "print(f'rank {fabric.global_rank} of {fabric.world_size} learned {mean}')"
    assert learned(run("-n 2", "python train.py", LIGHTNING + script, environment)) == [
        (0, 2, 0.5),
        (1, 2, 0.5),
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("launcher", ["python", "accelerate launch"])
def test_hugging_faces_trainer_spans_the_replicas(run, launcher):
    assert learned(run("-n 2 --gpus 1", f"{launcher} train.py", TRAINER)) == [(0, 2, 0), (1, 2, 0)]


@pytest.mark.parametrize(
    ("command", "script"),
    [
        (
            "FLAGS='--standalone --nnodes 1'; torchrun $FLAGS train.py",
            "import torch; torch.optim.SGD([torch.ones(1)], 1)",
        ),
        pytest.param("cat train.py | python", TRAINER, marks=pytest.mark.thorough),
        pytest.param("cat train.py | python", LIGHTNING + "fit(Quiet())", marks=pytest.mark.thorough),
    ],
    ids=["torchrun", "transformers", "lightning"],
)
def test_what_the_command_hides_is_stopped_before_it_trains_apart(run, command, script):
    result = run("-n 2", command, script)
    assert (result.returncode, "learned" in result.stdout) == (1, False)
    assert re.search("would train apart from the rest of the job's 2 replicas.*torchrun", result.stdout)


def test_mpirun_runs_once_and_starts_a_rank_in_each_replica(cluster, tmp_path):
    command = [
        program("mpirun"),
        "sh",
        "-c",
        "echo rank $OMPI_COMM_WORLD_RANK of $OMPI_COMM_WORLD_SIZE learned 0",
    ]
    assert learned(cluster.cli("run", "-n", 2, "--", *command, cwd=tmp_path)) == [(0, 2, 0), (1, 2, 0)]
