"""Every GPU in the cluster, as a cell. Read as plain values, since there may be ten thousand."""

from collections import defaultdict
from collections.abc import Sequence
from urllib.parse import quote

from django.urls import reverse
from django.utils.html import format_html_join
from django.utils.safestring import SafeString, mark_safe

from controlplane.dashboard.attention import idle_shares
from muster.units import counted
from scheduler.models import Device, DeviceShare, Node, NodeState

_CELLS = {tone: f'<i class="is-{tone}"></i>' for tone in ("used", "warning", "idle", "down")}


def tiles(nodes: Sequence[Node]) -> SafeString:
    """A link to each node, made of its GPUs."""
    held = set(DeviceShare.objects.filter(held=True).values_list("device", flat=True))
    wasted = set(idle_shares().values_list("device", flat=True))
    devices = defaultdict(list)
    for node_id, device, disabled in Device.objects.filter(present=True).values_list(
        "node", "pk", "disabled"
    ):
        devices[node_id].append((device, disabled))

    def tone(node: Node, device: int, disabled: bool) -> str:
        if device in held and node.state == NodeState.READY:
            return "warning" if device in wasted else "used"
        return "down" if disabled or node.closed else "idle"

    rows, base = [], reverse("cluster")
    for node in nodes:
        tones = [tone(node, *device) for device in devices[node.pk]]
        used = tones.count("used") + tones.count("warning")
        label = f"{node}: {node.status}, {used} of {counted(len(tones), 'GPU')} used"
        rows.append((f"{base}{quote(node.name)}/", label, mark_safe("".join(map(_CELLS.__getitem__, tones)))))
    # The list below the map serves the keyboard better than a thousand tab stops would.
    return format_html_join("", '<a href="{0}" aria-label="{1}" data-tip="{1}" tabindex="-1">{2}</a>', rows)
