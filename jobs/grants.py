"""The rights that a queue may grant to containers."""

import re
from typing import Any

from django.core.exceptions import ValidationError

SWITCHES = ("privileged", "host-network", "host-pid", "host-ipc")
KINDS = (
    *("host-path", "host-path-ro", "secret", "claim", "service-account", "capability", "volume", "resource"),
    *("priority-class", "runtime-class"),
)


def validate_grants(grants: Any) -> None:
    if not isinstance(grants, list):
        raise ValidationError('Give a list, such as ["secret:wandb", "host-path-ro:/data"].')
    for grant in grants:
        if grant not in SWITCHES and not re.fullmatch(f"({'|'.join(KINDS)}):[^\0]+", str(grant)):
            known = ", ".join([*SWITCHES, *(f"{kind}:NAME" for kind in KINDS)])
            raise ValidationError(
                "%(grant)r is not a right; use %(known)s.", params={"grant": grant, "known": known}
            )
