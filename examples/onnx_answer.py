"""Answers under a risk with only onnxruntime, tokenizers, NumPy and Pillow, from `fastvqa.export --onnx`'s folder.

python examples/onnx_answer.py exported/mine photo.jpg "What colour is the bus?" --risk 0.1
"""

import argparse
import json
import math
import os
import re
import unicodedata
import zlib
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports its use to its makers
import onnxruntime


class Model:
    """An exported model, which answers open questions about image files."""

    def __init__(self, folder: Path) -> None:
        self.session = onnxruntime.InferenceSession(folder / "model.onnx")
        self.settings = json.loads((folder / "onnx.json").read_bytes())
        vocabulary = json.loads((folder / "vocabulary.json").read_bytes())
        self.answers = vocabulary["answers"]
        self.token_ids = {word: number for number, word in enumerate(vocabulary["words"], 2)}  # 0 pads, 1 is unknown
        inputs = {each.name for each in self.session.get_inputs()}
        if inputs - {"sentence_tokens"} != {"words", "phrases", "image", "pixels"} or "side" not in self.settings:
            raise ValueError("this model takes other inputs than an open question's words and an encoder's pixels")
        self.tokenizer = None
        if "sentence_tokens" in inputs:
            from tokenizers import Tokenizer  # only a model with a text encoder needs it

            self.tokenizer = Tokenizer.from_file(str(folder / self.settings["tokenizer"]))

    def pixels(self, path: Path) -> np.ndarray:
        """Read an image as the encoder takes it: upright, on white, and resized to [side, side, 3].

        A file that fastvqa reads with more than Pillow, such as TIFF, is refused.
        """
        side = self.settings["side"]
        draft_side = self.settings["draft_side"]
        with Image.open(path) as file:
            if file.mode.startswith(("I", "F")) or ";16B" in str(file.tile):
                raise ValueError(f"{path} has more than 8 bits, which Pillow would not scale; save it with 8")
            if file.format in ("TIFF", "JPEG2000", "PPM"):  # in these, Pillow hides that colour has more than 8 bits
                raise ValueError(f"{path} is {file.format}, which Pillow may misread; save it as PNG")
            if file.format != "MPO" and getattr(file, "is_animated", False):
                raise ValueError(f"{path} has several frames; save the image that is meant as PNG")
            is_transparent = file.has_transparency_data
            if draft_side:
                file.draft(None, (draft_side, draft_side))
            upright = ImageOps.exif_transpose(file).convert("RGBA")
        on_white = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
        if is_transparent and all(highest - lowest < 16 for lowest, highest in on_white.getextrema()):
            raise ValueError(f"{path} shows nothing on white; save it without transparency")
        return np.asarray(on_white.resize((side, side), self.settings["resample"]))

    def words(self, question: str) -> list[str]:
        """Split a question into words as fastvqa does, and correct its typos, contractions and courtesies."""
        folded = unicodedata.normalize(self.settings["normal_form"], question).casefold().replace("’", "'")
        typos = self.settings["typos"]
        text = " ".join(typos.get(word, word) for word in re.findall(self.settings["word_pattern"], folded))
        for pattern, replacement in self.settings["rewrites"]:
            text = re.sub(pattern, replacement, text)
        return text.split()

    def ask(self, question: str, image: Path, risk: float) -> dict:
        """Return the answer, its confidence, and whether the input is in-distribution (`familiar`).

        The answer is None where the model abstains, to keep its error rate within `risk`.
        """
        words = self.words(question)
        if not words or not 0 <= risk <= 1:
            raise ValueError("a question needs a word, and a risk is a fraction from 0 to 1")
        # The out-of-distribution check takes hashes of the words, and of each pair of neighbours.
        phrases = {*words, *map(" ".join, pairwise(["", *words, ""]))}
        inputs = {
            "words": np.int64([[self.token_ids.get(word, 1) for word in words[: self.settings["max_words"]]]]),
            "phrases": np.int64([list({zlib.crc32(phrase.encode()) for phrase in phrases})]),
            "image": np.int64([0]),  # each question's row in `pixels`
            "pixels": self.pixels(image)[None],
        }
        if self.tokenizer:
            inputs["sentence_tokens"] = np.int64([self.tokenizer.encode(" ".join(words) + self.settings["ending"]).ids])
        answers, _, confidence, familiar, risk_score = (output[0] for output in self.session.run(None, inputs))
        thresholds = [threshold for level, threshold in self.settings["thresholds"] if level <= risk]
        passes = risk_score >= (thresholds[-1] if thresholds else math.inf)
        answer = self.answers[answers[0]] if passes else None
        return {"answer": answer, "confidence": float(confidence), "familiar": bool(familiar)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("question")
    parser.add_argument("--risk", type=float, default=0.2)
    options = parser.parse_args()
    print(json.dumps(Model(options.folder).ask(options.question, options.image, options.risk)))
