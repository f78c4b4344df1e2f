"""What runs inside a training process. Python 3.8 or later, standard library only."""

from muster_runtime.batches import BatchSplit, split_batch
from muster_runtime.checkpoints import Checkpoint, latest_checkpoint
from muster_runtime.errors import AgreementError, CheckpointError, MusterError, PeerError, SupersededError
from muster_runtime.handler import WorkerPreemptionHandler
from muster_runtime.platforms import Notice
from muster_runtime.termination import TerminationConfig
from muster_runtime.tracking import remember

__all__ = [
    "AgreementError",
    "BatchSplit",
    "Checkpoint",
    "CheckpointError",
    "MusterError",
    "Notice",
    "PeerError",
    "SupersededError",
    "TerminationConfig",
    "WorkerPreemptionHandler",
    "latest_checkpoint",
    "remember",
    "split_batch",
]
