from importlib import import_module

from django.apps import AppConfig


class ControlPlaneConfig(AppConfig):
    name = "controlplane"

    def ready(self) -> None:
        import_module("controlplane.celery")  # whatever runs an action must be able to send its wake-up
