"""The Celery application: `celery -A controlplane worker` and `celery -A controlplane beat`."""

import os

from celery import Celery

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "controlplane.settings")

app = Celery("muster", include=["scheduler.tasks"])
app.config_from_object("django.conf:settings", namespace="CELERY")
app.set_default()
