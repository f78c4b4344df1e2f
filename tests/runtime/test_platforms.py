"""Cloud notices, against a loopback mock."""

import socket

import pytest

from muster_runtime import TerminationConfig, platforms
from muster_runtime.platforms import PLATFORMS, GceWatcher, Notice
from tests.runtime.harness import NOTICE_AT_5, exit_codes, saved_step
from tests.runtime.metadata import AWS_ACTION, AZURE_EVENTS, GCE_MAINTENANCE, GCE_PREEMPTED
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("metadata")


def announce(metadata, seconds):
    metadata.pages[GCE_PREEMPTED] = "TRUE"
    metadata.interrupt_on_aws(seconds)
    metadata.schedule_on_azure(("Preempt", "trainer_0", seconds))


@pytest.mark.parametrize(
    ("platform", "detail", "seconds"),
    [
        ("gce", "GCE preemption", 30),
        ("aws", "AWS spot interruption (terminate)", 120),
        ("azure", "Azure scheduled event (Preempt)", 120),
    ],
)
def test_a_notice_says_what_is_coming_and_when(metadata, monkeypatch, job, platform, detail, seconds):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{job.hold_port()}")
    monkeypatch.setenv("no_proxy", "")
    poll = PLATFORMS[platform]()
    assert metadata.requests == []
    assert poll() is None
    announce(metadata, 120)
    notice = poll()
    assert notice.detail == detail
    assert seconds / 2 < notice.seconds <= seconds


@pytest.mark.parametrize(("has_gpu", "seconds"), [(True, 3600), (False, 60)])
def test_gce_maintenance_counts_down_from_when_it_was_first_seen(metadata, has_gpu, seconds):
    poll = GceWatcher(has_gpu=has_gpu)
    metadata.pages[GCE_MAINTENANCE] = "MIGRATE_ON_HOST_MAINTENANCE"
    assert poll() is None
    metadata.pages[GCE_MAINTENANCE] = "TERMINATE_ON_HOST_MAINTENANCE"
    first, second = poll(), poll()
    assert first.seconds == pytest.approx(seconds)
    assert second.seconds < first.seconds


def test_aws_falls_back_to_imdsv1(metadata):
    metadata.imds_v1_only = True
    metadata.interrupt_on_aws(-5)
    assert PLATFORMS["aws"]()() == Notice("AWS spot interruption (terminate)", 0)


def test_azure_heeds_only_this_machines_imminent_fatal_events(metadata):
    poll = PLATFORMS["azure"]()
    harmless = [
        ("Freeze", "trainer_0", 10),
        ("Preempt", "trainer_1", 10),
        ("Redeploy", "trainer_0", 7 * 86400),
    ]
    metadata.schedule_on_azure(*harmless)
    assert poll() is None
    metadata.schedule_on_azure(*harmless, ("Terminate", "trainer_0", 300), ("Reboot", "trainer_0", None))
    assert poll() == Notice("Azure scheduled event (Reboot)", 0)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    "page", ["<html>", "[]", "null", '{"time": 5, "Events": [{}]}', "x" * 2**21], ids=len
)
def test_nonsense_is_not_a_notice(metadata, platform, page):
    metadata.pages.update(dict.fromkeys([GCE_PREEMPTED, AWS_ACTION, AZURE_EVENTS], page))
    assert PLATFORMS[platform]()() is None


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_service_that_is_silent_or_gone_is_not_a_notice(monkeypatch, caplog, platform):
    monkeypatch.setattr(platforms, "TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        poll = PLATFORMS[platform](f"127.0.0.1:{silent.getsockname()[1]}")
        assert poll() is None
        silent.shutdown(socket.SHUT_RDWR)
        assert poll() is None
    assert caplog.text.count("Cannot read notices") == 1


@pytest.mark.parametrize(("platform", "code"), [("gce", 143), ("aws", 42), ("azure", 42)])
def test_a_preset_saves_and_exits_on_its_platforms_notice(job, metadata, platform, code):
    gang = job.start(
        2, platform=platform, termination={"time_till_termination": 0} if platform == "gce" else {}
    )
    wait_until(lambda: metadata.requests, "the first poll")
    announce(metadata, 1)
    assert exit_codes(gang) == [code, code]
    assert job.committed_steps() == [saved_step(gang)]
    assert gang[0].report()["notice"].lower().startswith(platform)


def test_the_signal_is_still_a_notice_under_a_preset(job):
    gang = job.start(2, platform="aws", **NOTICE_AT_5)
    assert exit_codes(gang) == [42, 42]
    assert gang[0].steps("saved") == [5]


def test_no_service_is_contacted_unless_its_platform_is_chosen(job, metadata):
    assert exit_codes(job.start(2, **NOTICE_AT_5)) == [42, 42]
    assert metadata.requests == []


def test_fields_left_out_take_the_presets_value():
    configs = [
        TerminationConfig(),
        TerminationConfig(time_till_termination=9),
        TerminationConfig.gce(),
        TerminationConfig.gce(restart_code=0),
        TerminationConfig.gce(time_till_termination=0),
        TerminationConfig.aws(),
        TerminationConfig.azure(restart_code=3),
    ]
    assert [(config.restart_code, config.time_till_termination) for config in configs] == [
        (42, 0), (42, 9), (143, 3600), (0, 3600), (143, 0), (42, 120), (3, 900)
    ]  # fmt: skip
