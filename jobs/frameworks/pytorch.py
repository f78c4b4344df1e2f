import math
import re

from jobs.frameworks.base import Framework
from jobs.gang import Gang, Member, split_endpoint


class PyTorch(Framework):
    """Serves `python train.py` and `torchrun train.py`, which overrides `direct` for its children."""

    def environment(self, gang: Gang, member: Member) -> dict[str, str]:
        host, port = split_endpoint(gang.leader)
        direct = {
            "MASTER_ADDR": host,
            "MASTER_PORT": port,
            "WORLD_SIZE": gang.size,
            "RANK": member.rank,
            # A replica sees only its own devices, so it is the sole process of its "node".
            "LOCAL_RANK": 0,
            "LOCAL_WORLD_SIZE": 1,
            "GROUP_RANK": member.rank,
            "GROUP_WORLD_SIZE": gang.size,
            "NODE_RANK": member.rank,
        }
        torchrun = {
            "PET_MASTER_ADDR": host,
            "PET_MASTER_PORT": port,
            "PET_NNODES": gang.size,
            "PET_NODE_RANK": member.rank,
            "PET_NPROC_PER_NODE": len(member.devices) or 1,
            # Left alone, torchrun kills its children 30 s after a signal, however long the grace.
            "PET_SHUTDOWN_TIMEOUT": math.ceil(gang.longest_grace),
        }
        return {name: str(value) for name, value in (direct | torchrun).items()}

    def hides_restart_code(self, log_tail: str, restart_code: int) -> bool:
        root_cause = log_tail.rpartition("Root Cause (first observed failure)")
        return bool(root_cause[1] and re.search(rf"exitcode\s*: {restart_code} ", root_cause[2]))
