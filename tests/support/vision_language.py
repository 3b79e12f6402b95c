"""Tiny vision-language models with random weights, saved with their processors."""

import torch
import transformers as tf

from tests.support.backbones import LAYER, SIZES, TEXT, WORDS

VISION = SIZES | LAYER | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
LANGUAGE = TEXT | LAYER | {"initializer_range": 0.2}
SPECIAL = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
CHAT = (
    "[CLS]{% for line in messages[0]['content'] %}{{ '<image>' if line['type'] == 'image' else line['text'] }}"
    "{% endfor %}<end_of_utterance>{% if add_generation_prompt %} it is{% endif %}"
)
MODELS = ["blip", "siglip", "idefics3"]


def save_model(name, folder):
    torch.manual_seed(0)
    tokenizer = tf.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
    if name == "blip":
        text = LANGUAGE | {"encoder_hidden_size": 16}
        model = tf.BlipForQuestionAnswering(tf.BlipConfig(text_config=text, vision_config=VISION))
        processor = tf.BlipProcessor(tf.BlipImageProcessor(size={"height": 32, "width": 32}), tokenizer)
    elif name == "siglip":
        text = LANGUAGE | {"max_position_embeddings": 12}
        model = tf.SiglipModel(tf.SiglipConfig(text_config=text, vision_config=VISION))
        processor = tf.SiglipProcessor(tf.SiglipImageProcessor(size={"height": 32, "width": 32}), tokenizer)
    else:
        tokenizer.add_tokens(SPECIAL, special_tokens=True)
        tokenizer.backend_tokenizer.post_processor = None
        tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, pad_token="[PAD]")
        text = LANGUAGE | {"model_type": "llama", "vocab_size": len(tokenizer)}
        config = tf.Idefics3Config(text_config=text, vision_config=VISION, image_token_id=len(WORDS), pad_token_id=1)
        model, side = tf.Idefics3ForConditionalGeneration(config), {"longest_edge": 32}
        pictures = tf.Idefics3ImageProcessor(size=side, max_image_size=side)
        processor = tf.Idefics3Processor(pictures, tokenizer, image_seq_len=4, chat_template=CHAT)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
