"""From a vision-language model's replies and log-probabilities to a calibrator.

    python examples/smolvlm_calibrator.py val.csv images/ --out smolvlm/

The table has the columns image, question and answer, and the model must not have been trained on it. The script
writes the model's log, replies.jsonl, and calibrator.json. A few dozen questions give a calibrated confidence. A risk
guarantee takes hundreds of images.
"""

import argparse
import csv
import json
from collections import defaultdict
from pathlib import Path

import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor

from fastvqa import Calibrator, api

flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
flags.add_argument("table", type=Path)
flags.add_argument("images", type=Path)
flags.add_argument("--out", type=Path, required=True, help="a new folder")
flags.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
options = flags.parse_args()

processor = AutoProcessor.from_pretrained(options.model, do_image_splitting=False)
model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)


@torch.inference_mode()
def ask(image: Image.Image, questions: list[str]) -> list[dict]:
    """Return the reply to each question about one image, with its tokens' log-probabilities."""
    patches = None
    replies = []
    for question in questions:
        content = [{"type": "image"}, {"type": "text", "text": f"{question} Answer briefly."}]
        prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = processor(text=prompt, images=[image], return_tensors="pt")
        if patches is None:  # the vision tower is most of the work, so it sees each image once
            patches = model.get_image_features(inputs.pixel_values, inputs.pixel_attention_mask).pooler_output[0]
        embeddings = model.get_input_embeddings()(inputs.input_ids)
        embeddings[inputs.input_ids == model.config.image_token_id] = patches
        output = model.generate(
            inputs_embeds=embeddings,
            attention_mask=inputs.attention_mask,
            max_new_tokens=16,
            do_sample=False,
            output_scores=True,
            return_dict_in_generate=True,
        )
        logprobs = model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)[0]
        replies.append({"prediction": processor.decode(output.sequences[0]), "logprobs": logprobs.tolist()})
    return replies


questions_by_image = defaultdict(dict)
with options.table.open(encoding="utf-8-sig", newline="") as table:
    for number, row in enumerate(csv.DictReader(table)):
        questions_by_image[row["image"]][number] = row["question"]

options.out.mkdir(parents=True)
log = options.out / "replies.jsonl"
with log.open("w") as file:
    for name, questions in questions_by_image.items():
        image = ImageOps.exif_transpose(Image.open(options.images / name)).convert("RGB")
        for (number, question), reply in zip(questions.items(), ask(image, list(questions.values())), strict=True):
            print(json.dumps({"question_id": number, "question": question} | reply), file=file)

# The replies are sentences, end tokens and all, and the references are words. `id=` numbers the table's rows.
path = options.out / "calibrator.json"
figures = api.calibrate(predictions=log, annotations=options.table, column="id=", matching="contains", out=path)
print(f"Accuracy: {figures['accuracy']:.1%} of {figures['questions']} questions.")

calibrator = Calibrator.load(path)
for raw, calibrated in zip((0.1, 0.5, 0.9), calibrator.confidence([0.1, 0.5, 0.9]), strict=True):
    print(f"A reply with a probability of {raw} is right with a probability of {calibrated:.2f}.")
print(calibrator.promise(0.3).explanation)
