from jobs.models.attempt import Attempt, Replica, Setback
from jobs.models.event import Event
from jobs.models.job import Job, Role
from jobs.models.queue import Queue

__all__ = ["Attempt", "Event", "Job", "Queue", "Replica", "Role", "Setback"]
