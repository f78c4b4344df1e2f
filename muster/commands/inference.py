"""Which framework's variables a command needs."""

from typing import NamedTuple

from muster.commands.launchers import Shape
from muster.commands.reading import Reading
from muster.commands.sources import Uses

LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
HUGGING_FACE_TRAINER = (r"(transformers|trl|sentence_transformers)\.(\w+\.)*\w*Trainer",)
_PROCESS_GROUP = r"torch\.distributed\.init_process_group"
# What shows that a script can train across replicas.
_DISTRIBUTED = {
    "pytorch": (
        *(*LIGHTNING, *HUGGING_FACE_TRAINER, "accelerate", "deepspeed"),
        *(r"torch\.distributed", r"torch\.nn\.parallel\.DistributedDataParallel"),
    ),
    "tensorflow": (r"tensorflow\.[\w.]*(MultiWorkerMirroredStrategy|TFConfigClusterResolver)",),
    "jax": (r"jax\.distributed", r"keras\.distribution\.initialize"),
    "xgboost": (r"xgboost\.(collective|rabit|tracker|RabitTracker)",),
}
_LIBRARIES = {"pytorch": "torch", "tensorflow": "tensorflow", "jax": "jax"}
_PLACE_IN_GANG = {"MUSTER_RANK", "MUSTER_INDEX", "MUSTER_WORLD_SIZE", "MUSTER_CLUSTER"}


class Inference(NamedTuple):
    framework: str
    because: str


def infer_framework(reading: Reading, shape: Shape) -> Inference | None:
    names = [launcher.name for launcher in reading.launchers]
    if "mpirun" in names:
        return Inference("mpi", "the command runs mpirun") if shape.most > 1 else None
    if "torchrun" in names or (names and shape.most > 1):
        return Inference("pytorch", f"the command runs {names[0]}")
    uses = reading.uses
    if shape.most == 1:
        return _for_one_replica(uses) if not names else None
    if divides_its_own_work(reading) and not uses.first(_PROCESS_GROUP):
        return None
    found = {framework: uses.first(*patterns) for framework, patterns in _DISTRIBUTED.items()}
    if "TF_CONFIG" in uses.variables:
        found["tensorflow"] = found["tensorflow"] or "TF_CONFIG"
    if not any(found.values()):
        found = {framework: uses.first(library) for framework, library in _LIBRARIES.items()}
    shown = [Inference(framework, f"the script uses {name}") for framework, name in found.items() if name]
    return shown[0] if len(shown) == 1 else None


def divides_its_own_work(reading: Reading) -> bool:
    """Such a command was written for `generic`, and its replicas may be meant to train apart."""
    return not _PLACE_IN_GANG.isdisjoint(reading.uses.variables)


def _for_one_replica(uses: Uses) -> Inference | None:
    """Only if it could not start otherwise. A script that runs on a workstation runs as it does there."""
    starts_processes = uses.first(r"(torch\.)?multiprocessing\.(spawn|start_processes|Process)")
    can_do_without = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} & uses.optional_variables
    if not (starts_processes or can_do_without) and (name := uses.first(_PROCESS_GROUP)):
        return Inference("pytorch", f"the script uses {name}")
    return None
