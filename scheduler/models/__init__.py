from scheduler.models.control import Control
from scheduler.models.history import Blame, Evidence, Preemption, PreemptionCause, Usage
from scheduler.models.node import Agent, Device, Node, NodeState
from scheduler.models.placement import DeviceShare, Placement
from scheduler.models.samples import ClusterSample, StepSample

__all__ = [
    "Agent",
    "Blame",
    "ClusterSample",
    "Control",
    "Device",
    "DeviceShare",
    "Evidence",
    "Node",
    "NodeState",
    "Placement",
    "Preemption",
    "PreemptionCause",
    "StepSample",
    "Usage",
]
