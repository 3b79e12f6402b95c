"""Pictures in memory, many questions at once, a split as a table, and where the model looked."""

import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from fastvqa import Predictor, api, evaluate
from fastvqa.data.questions import Questions
from fastvqa.ingest.prepared import open_data
from fastvqa.models.base import Encoding
from fastvqa.report.attention_map import Attention
from fastvqa.report.images import draw_attention
from fastvqa.runs import finishing
from fastvqa.runs.attention import attention_map
from fastvqa.runs.evaluator import Evaluator
from fastvqa.utils.errors import InputError
from tests.support import tiny
from tests.support.asking import COLOUR, read_table, run_predict
from tests.support.published import write

CELLS = np.float32([[0, 0, 0.5, 0.5], [0.5, 0, 1, 0.5], [0, 0.5, 0.5, 1], [0.5, 0.5, 1, 1]])


def test_a_follow_up_question_encodes_nothing_unless_the_picture_has_changed(picture_run, pictures, encoded, tmp_path):
    predictor, camera = Predictor(picture_run, "cpu"), shutil.copy(pictures / "test0.png", tmp_path / "camera.png")
    first = predictor.ask(COLOUR, camera)
    assert predictor.ask(COLOUR, camera) == first and predictor.attention(COLOUR, camera) and encoded == [1]
    shutil.copy(pictures / "test1.png", camera)
    assert predictor.ask(COLOUR, camera) != first and encoded == [1, 1]
    array = np.array(Image.open(camera))
    before = predictor.ask(COLOUR, array)
    array[:] = 0
    assert predictor.ask(COLOUR, array) != before


def test_only_the_last_pictures_are_remembered(picture_run, encoded):
    predictor, greys = Predictor(picture_run, "cpu"), [np.full((8, 8), level, np.uint8) for level in range(40)]
    predictor.ask_many([COLOUR] * 40, greys)
    predictor.ask_many([COLOUR] * 33, greys[7:])
    assert sum(encoded) == 41


def test_a_picture_in_any_form_gets_the_same_answer(predictor, pictures):
    path = pictures / "test0.png"
    answer = predictor.ask(COLOUR, path)
    assert answer != predictor.ask(COLOUR, pictures / "test1.png")
    with path.open("rb") as file, Image.open(path) as image:
        for picture in (str(path), file, file, io.BytesIO(path.read_bytes()), image, np.asarray(image)):
            assert predictor.ask(COLOUR, picture) == answer
        assert not file.closed and image.getpixel((0, 0))


@pytest.mark.parametrize(
    "picture", [np.zeros((3, 20, 30)), np.zeros((0, 0)), b"png", torch.zeros(4, 4), io.BytesIO(b"x")]
)
def test_what_is_no_picture_is_refused(predictor, picture):
    with pytest.raises(InputError, match="cannot be read as an image"):
        predictor.ask(COLOUR, picture)


def test_many_questions_get_the_answers_of_one_at_a_time_and_each_picture_is_encoded_once(
    predictor, picture_run, pictures, encoded
):
    paths = [pictures / f"test{index % 5}.png" for index in range(20)]
    questions = [(COLOUR, "Which shape?")[index % 2] for index in range(20)]
    singly = [predictor.ask(question, path) for question, path in zip(questions, paths, strict=True)]
    encoded.clear()
    for images in (paths, [io.BytesIO(path.read_bytes()) for path in paths]):
        answers = Predictor(picture_run, "cpu").ask_many(questions, images)
        assert [a.answer for a in answers] == [a.answer for a in singly]
        assert [a.confidence for a in answers] == pytest.approx([a.confidence for a in singly], abs=1e-3)
    assert encoded == [5, 5]
    assert predictor.ask_many([COLOUR] * 2, paths[0])[1].answer == singly[0].answer and predictor.ask_many([]) == []
    with pytest.raises(InputError, match="20 questions and 19 images"):
        predictor.ask_many(questions, paths[1:])


def test_the_attention_is_what_the_model_weighs_its_regions_by(predictor, picture_data):
    data, backbone, seen = open_data(picture_data), predictor.trained.model.backbone, []
    question = data.split("test")[0]
    with backbone.from_image.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])):
        predictor.trained.predict(Questions.of([question]), data.store)
    with backbone.key.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])):
        attention = attention_map(predictor.trained, question, data.store)
    torch.testing.assert_close(torch.from_numpy(attention.weights) @ seen[1], seen[0])
    assert not attention.by_occlusion and (attention.boxes == CELLS).all()


def test_hiding_regions_finds_the_one_that_gives_the_answer(run, monkeypatch):
    predictor, features = Predictor(run, "cpu"), np.zeros((4, 8), np.float32)
    backbone = predictor.trained.model.backbone
    monkeypatch.setattr(backbone, "has_attention", False)
    backbone.attention.direction.data.zero_()  # so it takes the regions' mean, which is green only with the third
    features[:, [0, 3]], features[2, 1] = 0.5, 8
    attention = predictor.attention(COLOUR, features=features, boxes=CELLS)
    assert predictor.ask(COLOUR, features=features).answer == "green"
    assert attention.by_occlusion and attention.weights[2] > 0.9
    with pytest.raises(InputError, match="no place to show"):
        predictor.attention(COLOUR, features=features)


def test_hiding_pixels_finds_the_cell_that_gives_the_answer(predictor, monkeypatch):
    """The backbone becomes one that sees only whether the second cell of the last row is white."""
    backbone = predictor.trained.model.backbone
    joint = torch.randn(backbone.width, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(backbone, "reads_pixels", True)
    monkeypatch.setattr(backbone, "pixels", lambda images: torch.tensor([[[images[0].getpixel((15, 35))[0] // 255]]]))
    monkeypatch.setattr(backbone, "forward", lambda batch: Encoding(100 * joint * batch.regions[batch.image, 0], None))
    picture = np.zeros((40, 40), np.uint8)
    picture[30:, 10:20] = 255
    attention = predictor.attention(COLOUR, picture)
    assert attention.weights[13] == pytest.approx(1, abs=1e-4)  # the other cells get rounding noise
    assert attention.boxes[13].tolist() == [0.25, 0.75, 0.5, 1]


def test_the_map_is_drawn_from_the_boxes():
    boxes, black = np.vstack([CELLS, [0, 0, 1, 1]]), Image.new("RGB", (200, 100))
    drawn = draw_attention(black, Attention(boxes, np.float32([0, 0.7, 0.1, 0, 0.2]), False))
    first, second, third, fourth = (drawn.getpixel(place)[0] for place in ((80, 40), (180, 40), (80, 90), (180, 90)))
    assert second > third > first == fourth > 0


def test_predict_draws_where_the_model_looked(picture_run, pictures, tmp_path):
    arguments = [
        picture_run,
        "--question",
        COLOUR,
        "--image",
        pictures / "test0.png",
        "--attention",
        tmp_path / "a.png",
    ]
    run_predict(*arguments)
    with Image.open(tmp_path / "a.png") as drawn:
        assert drawn.size == (768, 512) and np.ptp(np.asarray(drawn), axis=2).any()
    with pytest.raises(InputError, match="already exists"):
        run_predict(*arguments)


def test_the_report_shows_mistakes_beside_their_pictures_and_counts_the_overlap(picture_run, run, tmp_path):
    api.evaluate(picture_run, report=tmp_path / "copies.html", embed_pictures=True)
    page = (tmp_path / "copies.html").read_text()
    cards = re.findall(r'<article class="mistake">(.*?)</article>', page, re.S)
    assert cards and "0 of its 14 images and 0 of its 27 questions" in page
    for card in cards:
        (content,) = re.findall(r"data:image/jpeg;base64,([^\"]*)", card)
        assert Image.open(io.BytesIO(base64.b64decode(content))).size == (224, 149) and "<rect" in card
    assert "<figure" not in "".join(re.findall(r"<article.*?</article>", (run / "report.html").read_text(), re.S))


def test_a_picture_that_has_gone_or_changed_is_left_out(predictor, picture_data, tmp_path):
    data = open_data(picture_data)
    run, question = Evaluator(predictor.trained, data), data.split("test")[0]
    row, path = data.store.rows[question.image], tmp_path / "a.png"
    shutil.copy(data.store.entries[row].path, path)
    data.store.entries[row] = data.store.entries[row]._replace(path=str(path))
    assert finishing._page_image(run, question, embed=False)
    Image.new("RGB", (5, 5)).save(path)
    assert not finishing._page_image(run, question, embed=False)
    path.unlink()
    assert not finishing._page_image(run, question, embed=False)


@pytest.mark.parametrize("name", ["out.csv", "out.json"])
@pytest.mark.parametrize("risk", [(), ("--risk", 0.9)])
def test_a_split_s_file_is_scored_as_the_run_is(run, source, tmp_path, capsys, name, risk):
    run_predict(run, "--split", "test", "--out", tmp_path / name, "--confidence", "--top", 2, *risk)
    scored = tiny.printed_json(evaluate, capsys, "--predictions", tmp_path / name, "--annotations", source / "test.csv")
    rows = read_table(tmp_path / name) if name == "out.csv" else json.loads((tmp_path / name).read_text())
    answered = [row for row in rows if row["answer"]]
    assert len(rows) == 27 and scored["questions"] == len(answered) and ("abstained" in rows[0]) == bool(risk)
    if not risk:
        figures = json.loads((run / "metrics.json").read_text())["splits"]["test"]
        assert (scored["accuracy"], scored["ece"]) == pytest.approx((figures["accuracy"], figures["ece"]))
    if name == "out.csv":
        assert all(row["correct"] == str(row["answer"] == row["references"]) != row["answer_2"] for row in answered)


def test_abstentions_keep_their_rows(run, tmp_path):
    run_predict(run, "--split", "test", "--out", tmp_path / "a.csv", "--risk", 0.001)
    rows = read_table(tmp_path / "a.csv")
    assert len(rows) == 27 and {(row["answer"], row["correct"], row["abstained"]) for row in rows} == {("", "", "True")}


def test_ids_and_text_go_back_as_they_came(run, source, tmp_path, capsys):
    texts = {"201030415": '=HYPERLINK("http://x";"Which shape?")', "007": "@colour é", "-x": "+1 colour"}
    notes = write(
        tmp_path / "q.json", {i: {"imageId": "test0", "question": t, "answer": "-5"} for i, t in texts.items()}
    )
    tiny.prepare("--split", "test", notes, "--features", source / "features", "--out", tmp_path / "d")
    for name, flags in (("vqa.json", ()), ("gqa.json", ("--format", "gqa")), ("a.csv", ())):
        run_predict(run, "--data", tmp_path / "d", "--split", "test", "--out", tmp_path / name, *flags)
        assert (
            tiny.printed_json(evaluate, capsys, "--predictions", tmp_path / name, "--annotations", notes)["questions"]
            == 3
        )
    assert [row["question_id"] for row in json.loads((tmp_path / "vqa.json").read_text())] == list(texts)
    first = json.loads((tmp_path / "gqa.json").read_text())[0]
    assert list(first) == ["questionId", "prediction"] and first["questionId"] == "201030415"
    rows = [(row["image"], row["question"], row["references"]) for row in read_table(tmp_path / "a.csv")]
    assert rows == [("test0", f"'{text}", "-5") for text in texts.values()]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"features": torch.zeros(3, 8)}, "features must be a NumPy array or a file's path, got Tensor"),
        ({"features": np.zeros((1, 8)), "boxes": [[0, 0, 1, 1]]}, "boxes must be a NumPy array, got list"),
    ],
)
def test_features_and_boxes_of_another_type_are_not_taken_for_images(run, inputs, message):
    predictor = Predictor(run, "cpu")
    with pytest.raises(InputError, match=message):
        predictor.ask(COLOUR, **inputs)
    with pytest.raises(InputError, match=message):
        predictor.ask_many([COLOUR], [None], **{name: [value] for name, value in inputs.items()})
