"""Reading a doctor's profile."""

from pathlib import Path

import msgspec

from ttft.errors import InputError
from ttft.inputs.text import read_text
from ttft.record.profile import PROFILE_VERSION, Profile


def read_profile(path: Path) -> Profile:
    """From a doctor's folder, its profile.json, or its --json output. It must hold a fit."""
    path = path / "profile.json" if path.is_dir() else path
    try:
        fields = msgspec.json.decode(read_text(path), type=dict)
        fields = fields.get("profile", fields)
        version = fields.get("version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > PROFILE_VERSION:
            raise InputError(f"{path} is of a newer format than this ttft reads. Upgrade ttft.")
        profile = msgspec.convert(fields, Profile, str_keys=True)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a doctor's profile ({error}).") from None
    if profile.prefill_fit is None:
        raise InputError(f"{path} has no prefill fit. Run `ttft doctor` with a larger --budget.")
    return profile
