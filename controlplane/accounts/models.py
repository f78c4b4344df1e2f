import hashlib
from typing import Any

from django.conf import settings
from django.contrib.auth.models import AbstractUser
from django.db import models
from django.db.models import Q
from django.utils import timezone


class User(AbstractUser):
    """An admin is a superuser. Everyone else gets their rights from the queues that they belong to."""

    def save(self, *args: Any, **kwargs: Any) -> None:
        self.is_staff = self.is_superuser
        super().save(*args, **kwargs)


class TokenKind(models.TextChoices):
    USER = "user"
    AGENT = "agent"
    SIGN_IN = "sign-in"


def digest_of(secret: str) -> str:
    """Secrets are long and random, so a fast hash is enough."""
    return hashlib.sha256(secret.encode()).hexdigest()


class TokenQuerySet(models.QuerySet["Token"]):
    def valid(self) -> "TokenQuerySet":
        return self.filter(Q(expires_at=None) | Q(expires_at__gt=timezone.now()), revoked_at=None)

    def find(self, secret: str, kind: TokenKind) -> "Token | None":
        token = self.valid().filter(digest=digest_of(secret), kind=kind).select_related("user").first()
        # An agent's token belongs to the cluster, and outlasts the admin who made it.
        return token if token and (token.user.is_active or kind == TokenKind.AGENT) else None


class Token(models.Model):
    name = models.CharField(max_length=100)
    kind = models.CharField(max_length=16, choices=TokenKind)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="tokens")
    digest = models.CharField(max_length=64, unique=True, editable=False)
    created_at = models.DateTimeField(default=timezone.now)
    expires_at = models.DateTimeField(null=True, blank=True)
    revoked_at = models.DateTimeField(null=True, blank=True)

    objects = TokenQuerySet.as_manager()

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return f"{self.kind} token {self.name}"
