"""Runs a role that has an image under Podman or Docker, and any other as a process."""
