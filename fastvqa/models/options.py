"""The settings of the backbones in `zoo/`, and those that UpDn and the methods share with them.

They are declared apart from their classes so that `train` can offer every flag without importing every backbone.
A `retired` setting has no flag: it records how stored runs behaved before the default changed.
"""

from fastvqa.settings import Options, Setting

WORD_OPTIONS: Options = {
    "word_width": Setting(300, "width of the word vectors", low=1, high=4096, small=64),
    "word_vectors": Setting("", "a GloVe text file from which the word vectors start"),
}
ATTENTION_DROPOUT = Setting(0.2, "dropout in the attention over regions", high=0.99)
CLASSIFIER = Setting(
    "mlp",
    "mlp is UpDn's two layers; shallow is dropout and its last layer; linear is one plain layer, after any hidden "
    "layer that the backbone was published with",
    choices=("mlp", "shallow", "linear"),
)

# Every setting that a backbone of zoo/ has and UpDn lacks, in the order of `train --help`.
ZOO_OPTIONS = {
    "classifier": CLASSIFIER,
    "joint_width": Setting(5000, "width at which question and image meet; 0 for --width", high=16_384, small=0),
    "layers": Setting(6, "number of attention layers", low=1, high=48, small=2),
    "grid_size": Setting(0, "side of the square to which grids are padded; 0 if they are square already", high=64),
    "freeze": Setting(False, "leave the pretrained weights as they are"),
    "lora": Setting(0, "rank of LoRA adapters on the frozen pretrained model; 0 for none", high=1024),
    "weights": Setting("", "a published checkpoint to start from; without one, the weights start at random"),
    "tokenizer": Setting("", "the tokenizer of --weights, if not bert-base-uncased or the beit3.spm beside it"),
    "image_size": Setting(480, "side of the square to which images are resized", low=16, high=2048, small=64),
    "cache_outputs": Setting(True, "with --freeze, compute each output once and keep it on disk"),
    "pooling": Setting("last-word", "what the classifier reads: last-word or pooler", retired=True),
    "keep_aspect": Setting(True, "whether an image keeps its aspect ratio", retired=True),
    "vision_tower": Setting(True, "whether BLIP, SigLIP or SmolVLM sees the images itself", retired=True),
    "lower_case": Setting(True, "whether the question is put in lower case", retired=True),
}


def zoo_options(*names: str) -> Options:
    """Return the named settings of `ZOO_OPTIONS`, for a backbone's `options`."""
    return {name: ZOO_OPTIONS[name] for name in names}
