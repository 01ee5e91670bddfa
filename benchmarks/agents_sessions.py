"""How each real agent is set up and asked a few questions, in a home of its own."""

import json
import shlex
import subprocess
from dataclasses import dataclass, field

from benchmarks.agents_server import FILES, MODEL, module_name

_NOUNS = [
    "ledger",
    "harbour",
    "meadow",
    "signal",
    "copper",
    "lantern",
    "orchard",
    "timber",
    "quarry",
    "beacon",
]
_VERBS = ["weigh", "merge", "trace", "split"]
_FUNCTIONS_PER_FILE = 12


@dataclass(frozen=True)
class Session:
    command: list
    environment: dict = field(default_factory=dict)
    typed: str = ""


def _function_name(module, number):
    return f"{_VERBS[module // len(_NOUNS)]}_{_NOUNS[module % len(_NOUNS)]}_{number}"


def make_repository(folder, environment):
    """Too large for aider's map, which then shows the part that the question is about."""
    folder.mkdir()
    for module in range(FILES):
        text = f'"""Part {module}."""\n'
        for number in range(_FUNCTIONS_PER_FILE):
            called = _function_name((module + number + 1) % FILES, number)
            text += f"\n\ndef {_function_name(module, number)}(total, weight, steps):\n"
            text += f"    return {called}(total + weight * {number}, weight, steps - 1)\n"
        (folder / module_name(module)).write_text(text)
    for arguments in (
        "init -q",
        "config user.name Someone",
        "config user.email someone@example.com",
        "add .",
        "commit -qm Start",
    ):
        subprocess.run(["git", *arguments.split()], cwd=folder, env=environment, check=True)


def _question(number):
    return f"Question {number}: what does {_function_name(number * 7 % FILES, number)} do?"


def _aider(program, url, flags, lines):
    command = [program, "--model", f"openai/{MODEL}", "--map-tokens", "1024", *flags]
    command += ["--no-analytics", "--no-check-update", "--no-show-model-warnings"]
    command += ["--no-show-release-notes", "--yes-always", "--no-pretty", "--no-fancy-input"]
    environment = {"OPENAI_API_BASE": f"{url}/v1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    environment["PYTHONHASHSEED"] = "0"  # Its map otherwise differs from run to run.
    return [Session(command, environment, typed="\n".join([*lines, "/exit\n"]))]


def aider(program, url, home, questions=9, flags=()):
    return _aider(program, url, flags, [_question(number + 1) for number in range(questions)])


def aider_edits(program, url, home):
    lines = []
    for number in range(1, 6):
        name = module_name(number)
        lines += [f"/add {name}", f"Question {number}: Add a comment to {name}."]
    return _aider(program, url, ["--edit-format", "diff", "--no-auto-lint"], lines)


def opencode(program, url, home):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "dummy"},
        "models": {MODEL: {}},
    }
    config = {"provider": {"local": provider}, "model": f"local/{MODEL}", "autoupdate": False}
    _write(home / ".config/opencode/opencode.json", json.dumps(config))
    environment = {"OPENCODE_DISABLE_MODELS_FETCH": "1"}
    return [
        Session([program, "run", *(["-c"] if number > 1 else []), _question(number)], environment)
        for number in (1, 2, 3)
    ]


def codex(program, url, home):
    _write(
        home / ".codex/config.toml",
        f'model = "{MODEL}"\nmodel_provider = "local"\nsandbox_mode = "danger-full-access"\n'
        "check_for_update_on_startup = false\nanalytics.enabled = false\n"
        f'[model_providers.local]\nname = "Local"\nbase_url = "{url}/v1"\nwire_api = "responses"\n',
    )
    resumed = ["resume", "--last"]
    return [
        Session([program, "exec", *(resumed if number > 1 else []), _question(number)])
        for number in (1, 2, 3)
    ]


def qwen_code(program, url, home):
    settings = {
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"enableAutoUpdate": False},
    }
    _write(home / ".qwen/settings.json", json.dumps(settings))
    environment = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_MODEL": MODEL}
    commands = [
        shlex.join([program, "--yolo", *(["-c"] if number > 1 else []), "-p", _question(number)])
        for number in (1, 2, 3)
    ]
    # It rewrites its history on resuming, which shows only if one run sees both sides of that.
    return [Session(["sh", "-c", " && ".join(commands)], environment)]


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
