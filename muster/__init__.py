"""Muster's client, command line and agent. Nothing here needs Django."""

__version__ = "0.1.0"
