r"""The one rule that takes the final answer from a language model's reply.

1. Special tokens such as `</s>` and a terminal's colours are dropped, and so is reasoning up to the last `</think>`.
2. If the rest marks an answer, the last mark counts: `<answer>...</answer>`, JSON's `"answer": ...`, `\boxed{...}`,
   or the rest of the line after "Answer:" or "the correct answer is". Failing those, a plain "the answer is" counts,
   which as often begins an explanation, and then a last line that is all in bold.
3. Markdown's emphasis, LaTeX's wrappers and quotes around a marked answer are dropped.

A reply with none of these is its own final answer, to the letter.
"""

import re

from fastvqa.ingest.latex import without_wrappers

# Stands for the answer of a reply that gives none. The empty text would mean that there was no reply, and so no
# confidence either: a calibrator would leave the question out, though in use the reply may well pass its threshold.
NO_FINAL_ANSWER = "…"

_MAY_BE_WRAPPED = re.compile(r"[<*`\\$◁:：\0\x1b]|__|\sis\s", re.I)  # every rule below needs one of these
_SPECIAL_TOKEN = re.compile(r"<[|｜][\w▁]{1,40}[|｜]>|</?s>|<(?:bos|eos|pad|end_of_\w{1,20})>|\x1b\[[\d;]*m|\0")
_END_OF_REASONING = re.compile(r"</think(?:ing)?>|◁/think▷", re.I)
_START_OF_REASONING = re.compile(r"<think(?:ing)?>|◁think▷", re.I)
_EMPHASIS = re.compile(r"(?<![\w*])(\*{1,3}|__|`)(?=[^\s*])([^\n]{1,500}?)(?<=[^\s*])\1(?![\w*])")
_IN_DOLLARS = re.compile(r"\$\$?([^$]+)\$\$?")
_BOLD_LAST_LINE = re.compile(r"\n\*\*([^*\n]+)\*\*\s*\Z")
_TAGGED = re.compile(r"<answer>(.*?)(?:</answer>|\Z)", re.I | re.S)
# Braces may nest three deep. With no limit, a reply that repeats "\boxed{" for ever would take minutes.
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\})*+)\}")
_ANSWER_PHRASE = re.compile(
    r"""(?: (?: \b (?:answer | (?:correct|best|final) \s (?:option|choice)) | 答案 ) (?:\ | \s is)? [:：]
          | \b (?:correct|best|final) \s (?:answer|option|choice) \s is \b :?+ (?!\s not \b) )
        \s* (?=\S)""",
    re.I | re.X,
)
_PLAIN_PHRASE = re.compile(r"\banswer\sis\b(?!:|\snot\b)\s*(?=\S)", re.I)
_JSON_FIELD = re.compile(r"""[{,]\s*"(?:final_)?answer"\s*:\s*(?:"([^"\\]*)"|([-\w.]+))\s*[,}]""", re.I)
_IN_QUOTES = re.compile(r"""["'“‘]([^"“”]+?)\.?["'”’]""")


def final_answer(reply: str) -> str:
    """Return the final answer in a reply. Only the empty reply gives the empty text."""
    if not _MAY_BE_WRAPPED.search(reply):
        return reply
    text = _END_OF_REASONING.split(_SPECIAL_TOKEN.sub("", reply))[-1]
    text = _START_OF_REASONING.split(text)[0]  # reasoning that was cut off
    if tagged := _TAGGED.findall(text):
        text = tagged[-1]
    if fields := _JSON_FIELD.findall(text):
        text = "".join(fields[-1])  # its text or its number, of which the other is empty
    bold_line = _BOLD_LAST_LINE.search(text)
    text = without_wrappers(_EMPHASIS.sub(r"\2", text))
    marked = _last_marked(text)
    if marked is None:
        marked = text.strip().rpartition("\n")[2] if bold_line else text
    answer = marked.strip()
    if formula := _IN_DOLLARS.fullmatch(answer):
        answer = formula[1].strip()
    return answer or NO_FINAL_ANSWER


def _last_marked(text: str) -> str | None:
    """Return what the last box or phrase marks as the answer, or None if there is neither."""
    phrases = list(_ANSWER_PHRASE.finditer(text))
    boxes = list(_BOXED.finditer(text))
    if boxes and not (phrases and phrases[-1].start() >= boxes[-1].end()):
        return str(_ANSWER_PHRASE.split(boxes[-1][1])[-1])
    phrases = phrases or list(_PLAIN_PHRASE.finditer(text))
    if not phrases:
        return None
    line = text[phrases[-1].end() :].partition("\n")[0].rstrip().removesuffix(".")
    quoted = _IN_QUOTES.fullmatch(line)
    return quoted[1] if quoted else line
