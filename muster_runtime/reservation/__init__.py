"""A rendezvous: each node registers, and all are released with everyone's registrations.

The API is that of `tensorflowonspark.reservation`.
"""

from muster_runtime.reservation.client import MAX_RETRIES, Client
from muster_runtime.reservation.messages import MessageSocket
from muster_runtime.reservation.server import TFOS_SERVER_HOST, TFOS_SERVER_PORT, Server
from muster_runtime.reservation.store import ReservationError, Reservations

__all__ = [
    "MAX_RETRIES",
    "TFOS_SERVER_HOST",
    "TFOS_SERVER_PORT",
    "Client",
    "MessageSocket",
    "ReservationError",
    "Reservations",
    "Server",
]
