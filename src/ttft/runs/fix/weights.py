"""Finding a smaller quantisation of a server's model among the user's own files."""

import contextlib
import re
from pathlib import Path

from ttft.servers.command import ServerCommand
from ttft.servers.launch import ServerLaunch

_QUANTISATION = re.compile(r"(?i)(?<![a-z0-9])(i?q\d(_[a-z0-9]+)*|b?f16|f32)(?![a-z0-9])")


def smaller_weights(command: ServerCommand | None, launch: ServerLaunch | None) -> str | None:
    """The largest GGUF beside the model that is smaller, and differs in name only by that."""
    if not (command and launch and launch.weights_flag):
        return None
    with contextlib.suppress(OSError, ValueError):
        own = Path(command.value(launch.weights_flag) or "")
        name = _QUANTISATION.sub("", own.name)
        alike = (e for e in own.parent.glob("*.gguf") if _QUANTISATION.sub("", e.name) == name)
        smaller = (each for each in alike if each.stat().st_size < own.stat().st_size)
        return str(max(smaller, key=lambda each: each.stat().st_size))
    return None
