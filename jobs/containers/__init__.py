"""Roles that run an image: the pod that each comes to, where it may go, and what rights it needs."""
