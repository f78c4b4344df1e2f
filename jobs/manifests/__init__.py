"""Job files. Kubeflow's resources are converted to the one job spec as they are read."""

from jobs.manifests.reading import Submission, read_jobs

__all__ = ["Submission", "read_jobs"]
