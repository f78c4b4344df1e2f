from jobs.frameworks.base import Framework


class Generic(Framework):
    """Any program. It finds its peers in MUSTER_CLUSTER, and succeeds when every replica does."""
