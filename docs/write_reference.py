"""Writes the reference pages from the flags, the docstrings and the limits in the code. Run it as `make docs`.

A page lists its sections, and a section its parts. A part is some Markdown: a module's docstring, a table, or a
directive that mkdocstrings expands when the site is built.
"""

import argparse
import ast
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path

from fastvqa import calibrate, evaluate, export, predict, prepare, train
from fastvqa.data import question, regions, vocabulary
from fastvqa.ingest import reading, roles
from fastvqa.vision.limits import MAX_PIXELS

FOLDER = Path(__file__).with_name("reference")
NOTICE = "<!-- Written by `make docs` from the code. Edit that, and not this page. -->"
IN_PLAIN_MARKDOWN = "`make site` builds this page with each name's docstring. Python's `help` shows the same text."
Sections = dict[str, list[str]]


def docstring(module: str) -> str:
    """Return what a module's docstring tells users: all between its first line and any line "Implementation:"."""
    source = Path(find_spec(module).origin).read_text(encoding="utf-8")
    _, body = ast.get_docstring(ast.parse(source)).split("\n\n", 1)
    return body.partition("\nImplementation:\n")[0].strip()


def objects(module: str, names: str, members: str | None = None) -> str:
    """Return a directive for each of a module's `names`. If `members` are given, a class shows only those."""
    options = f"\n    options:\n      members: [{', '.join(members.split())}]" if members is not None else ""
    return "\n\n".join(f"::: {module}.{name}{options}" for name in names.split())


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    """Return a Markdown table."""
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def flag_row(parser: argparse.ArgumentParser, action: argparse.Action) -> list[str]:
    """Return a flag as `--help` spells it, and its help with any default that is not empty."""
    spelling = parser.formatter_class(parser.prog)._format_action_invocation(action)
    if action.default and action.nargs != 0 and "default" not in action.help:
        return [f"`{spelling}`", f"{action.help}; by default {action.default}"]
    return [f"`{spelling}`", action.help]


def command_parts(parser: argparse.ArgumentParser) -> list[str]:
    """Return a command's description, and a table for each group of its flags."""
    parts = [f"`{parser.prog}`: {parser.description}"]
    positionals, options, *groups = parser._action_groups
    general = [action for action in positionals._group_actions + options._group_actions if action.dest != "help"]
    parts.append(table(["Argument", "Meaning"], (flag_row(parser, action) for action in general)))
    for group in groups:
        if group._group_actions:
            rows = (flag_row(parser, action) for action in group._group_actions)
            parts += [table([group.title.capitalize(), "Meaning"], rows), group.description]
    return [part for part in parts if part]


def commands() -> Sections:
    """Return a section for each command."""
    return {
        "prepare": command_parts(prepare.parser()),
        "train": [*command_parts(train.parser({})), "Each [setting](settings.md) is a flag too."],
        "calibrate": command_parts(calibrate.parser()),
        "evaluate": command_parts(evaluate.parser()),
        "predict": command_parts(predict.parser()),
        "export": command_parts(export.parser()),
    }


def column_names(names_by_role: Mapping[str, str]) -> str:
    """Return a table of each role's usual column names, without those that the readers make up."""
    rows = []
    for role, names in names_by_role.items():
        spelt = [f"`{name}`" for name in names.split() if not name.startswith("(")]
        rows.append([f"`{role}`", ", ".join(spelt) or "only by `--column`"])
    return table(["Role", "Usual names"], rows)


def limits() -> str:
    """Return a table of the largest inputs."""
    rows = [
        ["A file of questions or predictions", f"{reading.MAX_BYTES >> 30} GiB, and {reading.MAX_RECORDS:,} records"],
        ["A question", f"{question.MAX_QUESTION_LENGTH:,} characters"],
        ["An answer", f"{question.MAX_ANSWER_LENGTH:,} characters"],
        ["Answers or choices of a question", f"{question.MAX_ANSWERS:,}"],
        ["Distinct answers", f"{vocabulary.MAX_CLASSES:,}"],
        ["Question types", f"{vocabulary.MAX_TYPES:,}"],
        ["An image", f"{MAX_PIXELS:,} pixels"],
        ["An image's features", f"{regions.MAX_REGIONS:,} regions of width {regions.MAX_WIDTH:,}, in float16's range"],
    ]
    return table(["Input", "At most"], rows)


def input_files() -> Sections:
    """Return the rules by which users' files are read."""
    return {
        "Formats": [docstring("fastvqa.ingest.documents")],
        "Splits": [docstring("fastvqa.ingest.discovery")],
        "Columns": [docstring("fastvqa.ingest.roles"), column_names(roles.QUESTION_NAMES)],
        "Tables": [docstring("fastvqa.ingest.spreadsheets")],
        "Nested files": [docstring("fastvqa.ingest.layouts")],
        "Matching answers": [docstring("fastvqa.ingest.scoring_rule")],
        "Multiple choice": [docstring("fastvqa.ingest.choices")],
        "Images": [docstring("fastvqa.vision.images")],
        "Image names": [docstring("fastvqa.ingest.names")],
        "Encoders": [docstring("fastvqa.vision.encoder_choice")],
        "Imported features": [docstring("fastvqa.ingest.features")],
        "Predictions": [docstring("fastvqa.ingest.prediction_files"), column_names(roles.PREDICTION_NAMES)],
        "Logs that hold the references": [docstring("fastvqa.ingest.prediction_column")],
        "The answer in a reply": [docstring("fastvqa.ingest.final_answer")],
        "Limits": [limits()],
    }


def output_files() -> Sections:
    """Return the formats of what the commands write."""
    return {
        "Overwriting": [docstring("fastvqa.utils.outputs")],
        "Prepared data": [docstring("fastvqa.data.folder")],
        "A run": [docstring("fastvqa.runs.folder")],
        "A file of answers": [docstring("fastvqa.runs.submission")],
        "An export": [docstring("fastvqa.serve.exporting")],
        "The ONNX graph": [docstring("fastvqa.serve.onnx_graph")],
    }


def python_api() -> Sections:
    """Return the public names of `fastvqa`."""
    return {
        "The commands": [
            docstring("fastvqa.api"),
            # `api.prepare` is an assignment, which mkdocstrings cannot follow.
            "::: fastvqa.runs.preparing.prepare\n    options:\n      heading: fastvqa.api.prepare",
            objects("fastvqa.api", "train calibrate evaluate predict export"),
            objects("fastvqa.ingest.options", "ReadOptions", members=""),
            objects("fastvqa", "InputError"),
        ],
        "Their results": [
            objects("fastvqa.ingest.summary", "Summary"),
            objects("fastvqa.api", "Results"),
            objects("fastvqa.report.comparison", "Row Spread Difference"),
        ],
        "Answering": [objects("fastvqa", "Predictor Answer"), objects("fastvqa.report.attention_map", "Attention")],
        "Calibrating": [
            objects("fastvqa", "Calibrator", members="load confidence promise"),
            objects("fastvqa.reliability.risk", "Guarantee"),
            objects("fastvqa", "glen_ensemble"),
        ],
        "The engine": [
            objects("fastvqa.engine", "TensorData", members=""),
            objects("fastvqa.engine", "build_model fit predict"),
        ],
    }


def base_classes() -> Sections:
    """Return what a user's own backbone or method builds on."""
    return {
        "Backbones": [objects("fastvqa.models", "Backbone Spec Batch Encoding region_mask")],
        "Methods": [objects("fastvqa.methods", "Method")],
        "Settings": [objects("fastvqa.settings", "Configurable Setting Settings DefaultContext")],
    }


def operators() -> Sections:
    """Return the public names of `fastvqa_kernels`, by family."""
    fk = "fastvqa_kernels"
    lowrank = "lowrank_factor lowrank_cross_entropy lowrank_softmax lowrank_ensemble_softmax lowrank_predict"
    step = "prefix_gru region_attention projected_attention bias_head_loss supcon_loss dropout linear"
    backends = "backend backend_for forced_backend BackendError gradient_errors compile_ahead"
    return {
        "Conventions": [docstring(fk)],
        "Linear heads": [objects(fk, "linear_cross_entropy LinearCrossEntropyLoss linear_binary_cross_entropy")],
        "Angular margins": [
            objects(fk, "AngularMarginLoss angular_margin_cross_entropy angular_margin_logits unit_rows")
        ],
        "Low-rank heads": [docstring(f"{fk}.lowrank"), objects(fk, f"LowRankHead {lowrank}")],
        "Memory": [docstring(f"{fk}.cross_entropy")],
        "Sharded heads": [docstring(f"{fk}.cross_entropy.sharded")],
        "Reweighting": [objects(fk, "chi2_dro_loss Chi2DROLoss chi2_dro_weights chi2_project kl_dro_loss")],
        "Parts of the training step": [objects(fk, step)],
        "The fused optimiser": [docstring(f"{fk}.adamax"), objects(fk, "FusedOptimiser Weight adamax_step_")],
        "Frozen transformers": [docstring(f"{fk}.frozen"), objects(fk, "FrozenLinear self_attention")],
        "Scoring logits": [
            docstring(f"{fk}.scoring"),
            objects(fk, "row_max log_odds softmax_moments mixed_log_softmax"),
        ],
        "Back ends": [objects(fk, f"{backends} cpu_has_bf16 cpu_prefers_int8")],
    }


def page(title: str, sections: Sections) -> str:
    """Return a whole page."""
    body = "\n\n".join(part for heading, parts in sections.items() for part in [f"## {heading}", *parts])
    notices = f"{NOTICE}\n\n{IN_PLAIN_MARKDOWN}" if "\n::: " in body else NOTICE
    return f"# {title}\n\n{notices}\n\n{body}\n"


def pages() -> dict[Path, str]:
    """Return the text of each page, by its path."""
    return {
        FOLDER / "commands.md": page("Commands", commands()),
        FOLDER / "input.md": page("Input files", input_files()),
        FOLDER / "output.md": page("Output files", output_files()),
        FOLDER / "metrics.md": page("Metrics", {"The keys": [docstring("fastvqa.reliability.metrics")]}),
        FOLDER / "python.md": page("Python API", python_api()),
        FOLDER / "classes.md": page("Base classes", base_classes()),
        FOLDER / "operators.md": page("Operators", operators()),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
