from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management import BaseCommand, CommandParser

from controlplane.backup.archive import restore
from jobs.audit import INSTALLER, record
from jobs.models import Job
from muster.units import counted


class Command(BaseCommand):
    help = "Restores a backup into a new home and an empty database, which may be SQLite or PostgreSQL."
    requires_system_checks = []

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", type=Path, help="what `muster backup` wrote")

    def handle(self, *args: Any, file: Path, **options: Any) -> None:
        restore(file)
        record("backup.restored", f"Restored from {file.name}.", actor=INSTALLER)
        self.stdout.write(f"Restored {counted(Job.objects.count(), 'job')} into {settings.MUSTER_HOME}.")
