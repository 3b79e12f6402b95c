"""Tiny backbones of transformers with random weights, saved as a user would hold them."""

import transformers as tf

from tests.support import tiny

OWN = "tests.support.own_backbone:MeanOfEverything"
WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "what", "colour", "is", "it", "which", "shape", "?"]
SIZES = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
TEXT = SIZES | {"vocab_size": len(WORDS), "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
LAYER = {"num_hidden_layers": 1}
CONFIGS = {
    "lxmert": lambda: tf.LxmertConfig(l_layers=1, x_layers=1, r_layers=1, visual_feat_dim=8, **TEXT),
    "visualbert": lambda: tf.VisualBertConfig(visual_embedding_dim=12, **TEXT, **LAYER),
    "vilt": lambda: tf.ViltConfig(image_size=32, patch_size=16, **TEXT, **LAYER),
    "bert": lambda: tf.BertConfig(**TEXT, **LAYER),
    "clip": lambda: tf.CLIPConfig(text_config=TEXT | LAYER, vision_config=SIZES | LAYER | {"image_size": 32}),
}


def save_backbone(name, folder):
    if name not in CONFIGS:
        return name
    tf.AutoModel.from_config(CONFIGS[name]()).save_pretrained(folder)
    tf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    if name == "vilt":
        tf.ViltImageProcessor(size={"shortest_edge": 32}, size_divisor=16).save_pretrained(folder)
    return folder


def shallow(backbone):
    flags = ["--backbone", str(backbone)]
    return [*flags, *tiny.usable(["--layers", "1"], flags)]
