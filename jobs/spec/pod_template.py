"""A Kubernetes pod template. Files are read as text, so its numbers and booleans are restored here."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from jobs.spec.values import as_text

_NUMBERS = re.compile(
    r".*(Seconds|Port|Threshold)|port|weight|priority|runAsUser|runAsGroup|fsGroup|supplementalGroups"
    r"|mode|defaultMode|maxSkew|minDomains|partition|lun"
)
_BOOLEANS = re.compile(
    r"host(Network|PID|IPC|Users|Process)|readOnly(RootFilesystem)?|optional|privileged|runAsNonRoot"
    r"|allowPrivilegeEscalation|automountServiceAccountToken|enableServiceLinks|shareProcessNamespace"
    r"|setHostnameAsFQDN|stdin(Once)?|tty"
)
# The keys of these mappings are the user's own words, so they say nothing of a type.
_FREE_FORM = {"labels", "annotations", "matchLabels", "nodeSelector", "volumeAttributes", "options"}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _typed(value: Any, field: str = "") -> Any:
    if isinstance(value, dict):
        return {
            as_text(key): _typed(item, "" if field in _FREE_FORM else key)
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list):
        return [_typed(item, field) for item in value if item is not None]
    text = as_text(value)
    if _NUMBERS.fullmatch(field):
        if field in ("mode", "defaultMode") and re.fullmatch(r"0o?[0-7]{1,4}", text):
            return int(text, 8)
        if re.fullmatch(r"-?[0-9]{1,18}", text):
            return int(text)
    return _TRUTH.get(text.lower(), text) if _BOOLEANS.fullmatch(field) else text


PodTemplate = Annotated[dict[str, Any], BeforeValidator(_typed)]
