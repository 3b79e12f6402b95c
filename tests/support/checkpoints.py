"""Small random checkpoints of ViLBERT and BEiT-3 under their publishers' keys, each with a tokenizer."""

import argparse
import io

import torch

from tests.support import golden, seeded

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "what", "colour", "is", "it", "which", "shape", "?"]
SIZES = {"vilbert": {"width": 32, "layers": 2}, "beit3": {"width": 128, "layers": 3, "image_size": 48}}


def state(name):
    """Every tensor that the original model had when golden/backbones.json was recorded."""
    tensors = {}
    for pattern, shape in golden("backbones")[name]["shapes"].items():
        layers = SIZES[name]["layers"] * (2 if "encoder.layer.N" in pattern else 1)
        for key in {pattern.replace(".N.", f".{layer}.") for layer in range(layers)}:
            tensors[key] = seeded.weight(key, shape)
    return tensors


def write(name, folder):
    """Returns the settings that load the checkpoint."""
    folder.mkdir(parents=True, exist_ok=True)
    if name == "vilbert":
        import transformers

        torch.save(state(name), folder / "model.pth")
        transformers.BertTokenizer(vocab={token: index for index, token in enumerate(TOKENS)}).save_pretrained(folder)
        return SIZES[name] | {"backbone": name, "weights": str(folder / "model.pth"), "tokenizer": str(folder)}

    from sentencepiece import SentencePieceTrainer

    pieces, text = io.BytesIO(), iter(["what is it", "which shape"])
    SentencePieceTrainer.train(sentence_iterator=text, model_writer=pieces, vocab_size=14, num_threads=1, minloglevel=2)
    (folder / "beit3.spm").write_bytes(pieces.getvalue())
    torch.save({"model": state(name), "args": argparse.Namespace(lr=3e-5)}, folder / "beit3_base_patch16_224.pth")
    return SIZES[name] | {"backbone": name, "weights": str(folder / "beit3_base_patch16_224.pth")}
