"""How long a replica that has had its notice may take."""

import math
import time

from muster.protocol import Stop

# A trainer that has saved still has to exit, and in a pod its reports come late.
AFTER_SAVE_SECONDS = 15.0


class Grace:
    def __init__(self, began: float) -> None:
        self._began, self._saving_at = began, -math.inf

    def left(self, stop: Stop, *, is_saving: bool) -> float:
        """Pass the latest order, because a forced cancel shortens the grace."""
        now = time.monotonic()
        if is_saving:
            self._saving_at = now
        extended = min(self._saving_at + AFTER_SAVE_SECONDS, self._began + stop.longest_grace)
        return max(self._began + stop.grace, extended) - now
