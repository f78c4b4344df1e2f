"""A real Kubernetes, and images to run on it, for tests and benchmarks. It needs no Docker and no registry."""
