"""A real Kubernetes, a real Podman and images for both, with no Docker and no registry."""
