"""The admin console. It changes state only through actions, so it cannot break an invariant."""

from django.contrib import admin
from django.contrib.auth.models import Group

from controlplane.admin import namespaces, nodes, queues, records, tokens, users

__all__ = ["namespaces", "nodes", "queues", "records", "tokens", "users"]

admin.site.site_header = admin.site.site_title = "Muster admin"
admin.site.index_title = "Administration"
admin.site.unregister(Group)  # rights come from queues
