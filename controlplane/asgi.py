"""The web application: `uvicorn controlplane.asgi:application`."""

import os

from django.core.asgi import get_asgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "controlplane.settings")
_django = get_asgi_application()

from controlplane.gateway import Gateway  # noqa: E402 (it imports models, so Django must be set up first)

application = Gateway(_django)
