"""Tests of the control plane on its database. They run on SQLite, and again on PostgreSQL."""

import logging

import pytest
from rest_framework.test import APIClient

from controlplane.accounts.actions import create_token
from controlplane.accounts.models import TokenKind
from tests.support.world import World


@pytest.fixture
def world(db, settings, tmp_path, caplog):
    settings.MUSTER_HOME = tmp_path
    yield World()
    # The loop logs a job's exception and goes on, which must not let a test pass.
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


@pytest.fixture
def api_as(world):
    def client_for(user):
        _, secret = create_token("test", TokenKind.USER, user, actor=world.actor)
        return APIClient(headers={"Authorization": f"Bearer {secret}"})

    return client_for


@pytest.fixture
def api(world, api_as):
    return api_as(world.admin)
