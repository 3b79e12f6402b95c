"""Turns chat transcripts and Label Studio tasks into flat records: dicts with one question each.

Each function here is offered any object of a user's file, and returns no records if the object is not of its kind.
"""

from collections.abc import Iterator
from typing import Any

from fastvqa.ingest.cells import as_list
from fastvqa.ingest.reading import BadRowError, Fields, format_value
from fastvqa.ingest.roles import Columns

_KIND_OF_SPEAKER = {
    "human": "question",
    "user": "question",
    "gpt": "answer",
    "assistant": "answer",
    "system": "system",
}
_IMAGE_KEYS = ("image", "image_url", "url", "path")  # of one part of a chat message
_LABEL_STUDIO_VALUE_KEYS = ("text", "choices", "number")


def turn_kind(turn: Any) -> str | None:
    """Return "question", "answer" or "system" for a turn of a conversation, and None for any other value."""
    if not isinstance(turn, dict):
        return None
    speaker = turn.get("from", turn.get("role"))
    if not isinstance(speaker, str):
        return None
    return _KIND_OF_SPEAKER.get(speaker)


def conversation_records(conversation: Fields, columns: Columns) -> list[Fields]:
    """Return a record for each question of a LLaVA conversation or of a list of chat messages.

    Every record gets the object's other fields, except any that could be taken for its question. The first keeps the
    object's id, and the later ones get ID-2, ID-3 and so on.

    Args:
        conversation: An object, one of whose fields may be a list of turns.
        columns: For each role, such as "id" or "question", the object's fields that could have it, the likeliest first.
    """
    turns_key = next((key for key, value in conversation.items() if _is_list_of_turns(value)), None)
    if turns_key is None:
        return []
    records = _pair_turns(conversation[turns_key])
    if "id" in columns:
        id_column = columns["id"][0]
        identifier = conversation[id_column]
        for number, record in enumerate(records, 1):
            record[id_column] = identifier if number == 1 else f"{identifier}-{number}"
    withheld = (turns_key, *columns.get("question", ()))
    shared = {key: value for key, value in conversation.items() if key not in withheld}
    return [shared | record for record in records]


def _is_list_of_turns(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and turn_kind(value[0]) is not None


def _pair_turns(turns: list[Any]) -> list[Fields]:
    """Return a record for each question, with the answer that follows it and the image that was shown last."""
    records: list[Fields] = []
    image_field: Fields = {}
    for turn in turns:
        kind = turn_kind(turn)
        awaits_answer = bool(records) and "answer" not in records[-1]
        if kind == "question":
            text, images = _text_and_images(turn)
            if images:
                image_field = {"image": images}
            records.append({"question": text, **image_field})
        elif kind == "answer" and awaits_answer:
            records[-1]["answer"], _ = _text_and_images(turn)
        elif kind != "system":
            raise BadRowError(f"a conversation must go from question to answer, and has {format_value(turn)}")
    return records


def _text_and_images(turn: Fields) -> tuple[Any, list[Any]]:
    """Return a turn's text, without LLaVA's <image> marker, and the images among its parts."""
    content = turn.get("value", turn.get("content"))
    images = []
    if isinstance(content, list):
        parts = [part for part in content if isinstance(part, dict)]
        content = " ".join(part["text"] for part in parts if isinstance(part.get("text"), str))
        for part in parts:
            images += [part[key] for key in _IMAGE_KEYS if part.get(key)]
    if isinstance(content, str):
        content = content.replace("<image>", "")
    return content, images


def label_studio_records(task: Fields) -> list[Fields]:
    """Return the one record of a Label Studio task.

    It has the task's id, the fields of its `data`, and a column for each input control. That column holds what the
    annotators entered there: a list, or the value itself if there is only one.
    """
    is_task = "id" in task and isinstance(task.get("data"), dict) and isinstance(task.get("annotations"), list)
    if not is_task:
        return []
    entered: dict[str, list[Any]] = {}
    try:
        for control, value in _entered_values(task["annotations"]):
            entered.setdefault(control, []).extend(as_list(value) or [value])
    except (KeyError, TypeError, AttributeError) as error:
        raise BadRowError(f"its annotations are not as Label Studio writes them ({error!r})") from error
    record = {"id": task["id"], **task["data"]}
    for control, values in entered.items():
        record[control] = values[0] if len(values) == 1 else values
    return [record]


def _entered_values(annotations: list[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the control's name and the value of each entry, in the annotations that were not cancelled."""
    for annotation in annotations:
        if annotation.get("was_cancelled"):
            continue
        for result in annotation["result"]:
            for key in _LABEL_STUDIO_VALUE_KEYS:
                if key in result["value"]:
                    yield result["from_name"], result["value"][key]
