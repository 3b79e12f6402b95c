"""Tiny synthetic stand-ins for the public data sets, in the files and folders in which those are published."""

import base64
import io
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

COLOURS = ("red", "blue")
FIRST = {"train": 10, "val": 20, "test": 30}  # each split has two pictures, numbered from here, with a question each


def rows(split):
    return [
        (FIRST[split] + index, f"What colour is thing {FIRST[split] + index}?", c) for index, c in enumerate(COLOURS)
    ]


def png(number):
    content = io.BytesIO()
    Image.fromarray(np.random.RandomState(number).randint(256, size=(8, 8, 3), dtype=np.uint8)).save(content, "PNG")
    return content.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_parquet(path, records, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(records, metadata=metadata), path)
    return path


def write_workbook(path, **sheets):
    workbook = pytest.importorskip("openpyxl").Workbook(write_only=True)
    for title, table in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in table:
            sheet.append(row)
    workbook.save(path)
    return path


def write_lmdb(path, images):
    with pytest.importorskip("lmdb").open(str(path)) as database, database.begin(write=True) as transaction:
        for key, fields in images.items():
            transaction.put(key.encode(), pickle.dumps(fields))
        transaction.put(b"keys", pickle.dumps([key.encode() for key in images]))
    return path


def write_imdb(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, np.array([{"create_time": "", "dataset_name": "vqa", "version": 1, "has_answer": True}, *records]))
    return path


def regions(number):
    random = np.random.RandomState(number)
    return {"features": random.rand(3, 8).astype("f4"), "bbox": np.float32([[0, 0, 4, 4], [4, 4, 8, 8], [0, 0, 8, 8]])}


def write_tsv(path, names):
    """Bottom-up's layout, for {name: number}."""
    packed = {
        name: [base64.b64encode(regions(n)[k].tobytes()).decode() for k in ("bbox", "features")]
        for name, n in names.items()
    }
    return write(path, "".join("\t".join([str(name), "8", "8", "3", *cells]) + "\n" for name, cells in packed.items()))


def crowd(answer):
    return [{"answer": answer, "answer_confidence": "yes", "answer_id": index} for index in range(1, 11)]


def coco(root):
    for split in FIRST:
        for number, _, _ in rows(split):
            write(root / f"coco/{split}2014/COCO_{split}2014_{number:012}.jpg", png(number))


def vqa(root):
    coco(root)
    for split in ("train", "val"):
        asked = [{"question_id": n, "image_id": n, "question": text} for n, text, _ in rows(split)]
        notes = [
            {"question_id": n, "image_id": n, "answers": crowd(a), "multiple_choice_answer": a}
            for n, _, a in rows(split)
        ]
        write(root / f"vqa-v2/v2_OpenEnded_mscoco_{split}2014_questions.json", {"info": {}, "questions": asked})
        write(root / f"vqa-v2/v2_mscoco_{split}2014_annotations.json", {"info": {}, "annotations": notes})
        write(root / f"ok-vqa/OpenEnded_mscoco_{split}2014_questions.json", {"questions": asked})
        write(root / f"ok-vqa/mscoco_{split}2014_annotations.json", {"annotations": notes})
        name = "train" if split == "train" else "test"
        write(root / f"vqa-cp/vqacp_v2_{name}_questions.json", [q | {"coco_split": "val2014"} for q in asked])
        write(root / f"vqa-cp/vqacp_v2_{name}_annotations.json", notes)
        if split == "val":
            write(root / "advqa/v1_OpenEnded_mscoco_val2017_advqa_questions.json", {"questions": asked})
            write(root / "advqa/v1_mscoco_val2017_advqa_annotations.json", {"annotations": notes})
    write_tsv(root / "trainval_36.tsv", {n: n for split in FIRST for n, _, _ in rows(split)})


def a_okvqa(root):
    coco(root)
    for split in FIRST:
        records = [
            {"split": split, "image_id": n, "question_id": f"q{n}", "question": text, "choices": list(COLOURS)}
            | {"difficult_direct_answer": False}
            | ({"direct_answers": [answer] * 10, "correct_choice_idx": 0} if split != "test" else {})
            for n, text, answer in rows(split)
        ]
        write(root / f"a-okvqa/aokvqa_v1p0_{split}.json", records)


def gqa(root):
    for split, name in (("train", "train"), ("val", "val"), ("test", "testdev")):
        links = {"annotations": {"answer": {}, "question": {"2": "7"}}, "fullAnswer": "It is.", "types": {}}
        records = {f"20{n}": links | {"imageId": f"n{n}", "question": text, "answer": a} for n, text, a in rows(split)}
        write(root / f"gqa/{name}_balanced_questions.json", records)
        for n, _, _ in rows(split):
            write(root / f"gqa/images/n{n}.jpg", png(n))


def vizwiz(root):
    for split in FIRST:
        records = [
            {"image": f"VizWiz_{split}_{n:08}.jpg", "question": text}
            | ({"answers": crowd(a)} if split != "test" else {})
            for n, text, a in rows(split)
        ]
        write(root / f"vizwiz/Annotations/{split}.json", records)
        for n, _, _ in rows(split):
            write(root / f"vizwiz/{split}/VizWiz_{split}_{n:08}.jpg", png(n))


def clevr(root):
    for split in FIRST:
        records = [
            {"image_index": n, "split": split, "image_filename": f"CLEVR_{split}_{n:06}.png", "question": text}
            | ({"answer": answer, "program": [{"function": "scene"}]} if split != "test" else {})
            for n, text, answer in rows(split)
        ]
        write(
            root / f"CLEVR_v1.0/questions/CLEVR_{split}_questions.json",
            {"info": {"split": split}, "questions": records},
        )
        for n, _, _ in rows(split):
            write(root / f"CLEVR_v1.0/images/{split}/CLEVR_{split}_{n:06}.png", png(n))


def visual7w(root):
    images = [
        {"image_id": n, "filename": f"v7w_{n}.jpg", "split": split}
        | {"qa_pairs": [{"qa_id": n, "image_id": n, "question": text, "answer": a, "multiple_choices": ["x"]}]}
        for split in FIRST
        for n, text, a in rows(split)
    ]
    write(root / "visual7w/dataset_v7w_telling.json", {"dataset": "visual7w", "version": "1.0", "images": images})
    for image in images:
        write(root / "visual7w/images" / image["filename"], png(image["image_id"]))


def llava(root):
    coco(root)
    records = [
        {"id": f"{n:012}", "image": f"{n:012}.jpg"}
        | {"conversations": [{"from": "human", "value": f"<image>\n{text}"}, {"from": "gpt", "value": answer}]}
        for n, text, answer in rows("train")
    ]
    write(root / "llava_instruct.json", records)


def vqa_rad(root):
    records = [
        {"qid": n, "phrase_type": kind, "image_name": f"synpic{n}.jpg", "question": text, "answer": answer}
        for split, kind in (("train", "freeform"), ("test", "test_para"))
        for n, text, answer in rows(split)
    ]
    write(root / "vqa-rad/VQA_RAD Dataset Public.json", records)
    for record in records:
        write(root / "vqa-rad/images" / record["image_name"], png(record["qid"]))


def vqa_med(root):
    names = {
        "train": "All_QA_Pairs_train",
        "val": "All_QA_Pairs_val",
        "test": "VQAMed2019_Test_Questions_w_Ref_Answers",
    }
    for split, name in names.items():
        kind = "organ|" if split == "test" else ""
        write(root / f"vqa-med-2019/{name}.txt", "\n".join(f"synpic{n}|{kind}{text}|{a}" for n, text, a in rows(split)))
        for n, _, _ in rows(split):
            write(root / f"vqa-med-2019/images/synpic{n}.jpg", png(n))


def slake(root):
    for split, name in (("train", "train"), ("val", "validate"), ("test", "test")):
        records = [
            {"img_id": n, "img_name": f"xmlab{n}/source.jpg", "question": text, "answer": a, "q_lang": "en", "qid": n}
            for n, text, a in rows(split)
        ]
        write(root / f"slake/{name}.json", records)
        for n, _, _ in rows(split):
            write(root / f"slake/imgs/xmlab{n}/source.jpg", png(n))


def pathvqa(root):
    for split in FIRST:
        records = [
            {"img_id": f"{split}_{n:04}", "question_id": n, "sent": t, "label": {a: 1}} for n, t, a in rows(split)
        ]
        write(root / f"pvqa/qas/{split}_vqa.pkl", pickle.dumps(records))
        for n, _, _ in rows(split):
            write(root / f"pvqa/images/{split}/{split}_{n:04}.jpg", png(n))


def hugging_face(root):
    for split, name in (("train", "train"), ("val", "validation"), ("test", "test")):
        for shard, (n, text, answer) in enumerate(rows(split)):
            record = {"image": {"bytes": png(n), "path": "0.png"}, "question": text, "answer": answer}
            write_parquet(root / f"export/data/{name}-{shard:05}-of-00002-{n:x}a1b2c3d4.parquet", [record])


def mmf(root):
    images = {}
    for split in ("train", "val"):
        names = {n: f"COCO_{split}2014_{n:012}" for n, _, _ in rows(split)}
        records = [
            {"image_name": names[n], "image_id": n, "question_id": np.int64(n), "question_str": text}
            | {"question_tokens": text.split(), "all_answers": [answer] * 10, "valid_answers": [answer, "<copy>"]}
            for n, text, answer in rows(split)
        ]
        write_imdb(root / f"mmf/imdb_{split}2014.npy", records)
        images |= {name: regions(n) | {"image_width": 8, "image_height": 8} for n, name in names.items()}
    write_lmdb(root / "mmf/trainval2014.lmdb", images)
