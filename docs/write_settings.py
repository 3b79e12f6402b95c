"""Writes reference/settings.md from the declarations in the code. Run it as `make docs`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastvqa.engine.plugins import built_in_classes
from fastvqa.models import Backbone
from fastvqa.settings import GENERAL, MIN_PAPER_QUESTIONS, DefaultContext, Setting, flag

PAGE = Path(__file__).parent / "reference" / "settings.md"
PRESETS = ("paper", "small")
TYPICAL = 5000  # training questions
INTRODUCTION = f"""\
# All settings

<!-- Written by `make docs` from the declarations in the code. Edit those, and not this page. -->

Each setting is a flag of `python -m fastvqa.train`, a key of its `--config` file and a keyword of `fastvqa.api.train`.
Keywords are spelt with underscores, as in `batch_size`. A switch such as `--freeze` is turned off by `--no-freeze`.

The last two columns give the default under each preset. \
A run gets `paper` from {MIN_PAPER_QUESTIONS:,} training questions, and
`small` below that. Each of these overrides those before it: the preset, the backbone, the method, the source of
`--init-from`, your config file, and your flags. A setting that the chosen method and backbone do not have is refused.
Some of UpDn's defaults depend on the amount of data, and are shown for {TYPICAL:,} questions.
Under `small`, it trains for about 150,000 samples, in 10 to 30 epochs.
With under 5,000 questions it defaults to `--joint gated --word-bag --question-dropout 0.3`, \
and with under 1,500 to `--batch-size 64`.
"""


def format_value(value: Any) -> str:
    """Return a setting's value as the page shows it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple):
        return " ".join(map(format_value, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def allowed_values(setting: Setting) -> str:
    """Describe the values that a setting takes: its choices, or its range."""
    if isinstance(setting.default, bool | str):
        return ", ".join(f"`{choice}`" for choice in setting.choices)
    if setting.high == math.inf:
        return f"{setting.low:,} or more"
    return f"{setting.low:,} to {setting.high:,}"


def table(settings: Mapping[str, Setting], defaults: Mapping[str, Mapping[str, Any]]) -> str:
    """Return a Markdown table of settings. `defaults` holds, by preset, the values that override their own defaults."""
    lines = ["| Flag | What it sets | Values | `paper` | `small` |", "| --- | --- | --- | --- | --- |"]
    for name, setting in settings.items():
        values = [format_value(defaults[preset].get(name, setting.default_under(preset))) for preset in PRESETS]
        lines.append(f"| `{flag(name)}` | {setting.help} | {allowed_values(setting)} | {' | '.join(values)} |")
    return "\n".join(lines) + "\n"


def changed_defaults(defaults: Mapping[str, Mapping[str, Any]], options: Mapping[str, Setting]) -> str:
    """Return a sentence for each preset under which a method or backbone changes other settings' defaults."""
    sentences = []
    left_out = {*options, *Backbone.options}  # those in its table, and those that a backbone has given up
    for preset in PRESETS:
        changes = []
        for name, value in defaults[preset].items():
            is_general_default = name in GENERAL and value == GENERAL[name].default_under(preset)
            if name not in left_out and not is_general_default:
                changes.append(f"`{flag(name)} {format_value(value)}`")
        if changes:
            sentences.append(f"Under `{preset}` it defaults to {', '.join(changes)}.\n")
    return "".join(sentences)


def page() -> str:
    """Return the whole page: the general settings, and then those of each method and backbone."""
    current = {name: setting for name, setting in GENERAL.items() if not setting.retired}
    general = table(current, {preset: {"preset": preset} for preset in PRESETS})
    parts = [INTRODUCTION, "## Every run\n", general]
    for kind in ("method", "backbone"):
        parts.append(f"## {kind.capitalize()}s\n")
        for choosing_flag, plugin in built_in_classes().items():
            if choosing_flag.startswith(f"--{kind}"):
                options = {name: setting for name, setting in plugin.all_options().items() if not setting.retired}
                defaults = {preset: plugin.defaults_in(DefaultContext(preset, TYPICAL, {})) for preset in PRESETS}
                parts += [f"### `{choosing_flag}`\n", table(options, defaults), changed_defaults(defaults, options)]
        if kind == "method":
            parts.append("It also has the settings and the defaults of its `--member`.\n")
    return "\n".join(filter(None, parts))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
