"""Container images of one layer, which holds a static BusyBox."""

import hashlib
import io
import json
import platform
import subprocess
import sys
import tarfile
from pathlib import Path

BUSYBOX = Path("/bin/busybox")
PAUSE, PLAIN, GREETER = "localhost/pause:1", "localhost/plain:1", "localhost/greeter:1"
# With these mounted from the host, the images can run this Python and its packages.
PYTHON_FOLDERS = sorted({"/usr", sys.base_prefix, sys.prefix})
# And in these, /bin/sh is what it is in most real images.
OTHER_SHELLS = {f"localhost/{shell}:1": f"/usr/bin/{shell}" for shell in ("dash", "bash")}
_CONFIGS: dict[str, dict[str, list[str]]] = {
    **{name: {} for name in OTHER_SHELLS},
    PAUSE: {"Entrypoint": ["/bin/sleep", "2147483647"]},
    PLAIN: {"Cmd": ["/bin/sh"]},
    GREETER: {
        "Entrypoint": ["/bin/sh", "-c", 'echo "hello $0 from rank $MUSTER_RANK"; "$@"; echo done'],
        "Cmd": ["world"],
    },
}


def write_images(target: Path) -> None:
    """In the format of `docker save`."""
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    variables = [f"PATH=/bin:{Path(sys.executable).parent}", "PYTHONPATH=/from/the/image"]
    with tarfile.open(target, "w") as tar:
        manifest = []
        for number, (name, config) in enumerate(_CONFIGS.items()):
            layer = _layer(OTHER_SHELLS.get(name, "busybox"))
            image = {
                "os": "linux",
                "architecture": architecture,
                "config": {"Env": variables, **config},
                "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
            }
            _add(tar, f"{number}.tar", layer)
            _add(tar, f"{number}.json", json.dumps(image).encode())
            manifest.append({"Config": f"{number}.json", "RepoTags": [name], "Layers": [f"{number}.tar"]})
        _add(tar, "manifest.json", json.dumps(manifest).encode())


def _layer(shell: str) -> bytes:
    applets = set(subprocess.check_output([BUSYBOX, "--list"], text=True).split()) - {"busybox"}
    links = {f"bin/{applet}": "busybox" for applet in applets} | {"lib": "usr/lib", "lib64": "usr/lib64"}
    links["bin/sh"] = shell
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        for folder in ("bin", "etc", "tmp", "usr"):
            _add(tar, folder, type=tarfile.DIRTYPE, mode=0o1777 if folder == "tmp" else 0o755)
        _add(tar, "bin/busybox", BUSYBOX.read_bytes(), mode=0o755)
        for name, destination in sorted(links.items()):
            _add(tar, name, type=tarfile.SYMTYPE, linkname=destination)
    return layer.getvalue()


def _add(tar: tarfile.TarFile, name: str, data: bytes = b"", **fields: object) -> None:
    member = tarfile.TarInfo(name)
    for field, value in {"size": len(data), **fields}.items():
        setattr(member, field, value)
    tar.addfile(member, io.BytesIO(data))
