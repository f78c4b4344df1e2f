"""The tokens that `muster up` keeps in its home, so that they stay the same from one run to the next."""

from contextlib import suppress
from pathlib import Path

from controlplane.accounts.actions import create_token
from controlplane.accounts.models import Token, TokenKind, User
from jobs.audit import INSTALLER
from muster.files import write_atomically

TOKEN_NAME = "muster-up"


def kept_token(home: Path, kind: TokenKind, admin: User) -> str:
    path = home / f"{kind}-token"
    with suppress(FileNotFoundError):
        if Token.objects.find(secret := path.read_text().strip(), kind):
            return secret
    _, secret = create_token(TOKEN_NAME, kind, admin, actor=INSTALLER)
    write_atomically(path, secret, durable=True)
    return secret
