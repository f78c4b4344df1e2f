import hashlib
import re

# Leaves room in a DNS label's 63 characters for a role and an index.
_LONGEST = 40


def host_prefix(job_name: str) -> str:
    """The job's name if it can start a host's name, else a short form that no other name shares."""
    legal = re.sub(r"^[^a-z]+|-+$", "", re.sub(r"[^a-z0-9]+", "-", job_name.lower()))
    if len(job_name) <= _LONGEST and re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", job_name):
        return job_name
    digest = hashlib.sha256(job_name.encode()).hexdigest()[:8]
    return f"{legal[: _LONGEST - len(digest) - 1].rstrip('-') or 'job'}-{digest}"
