"""Tiny random SmolVLM models, and what transformers makes of their prompts and images."""

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from support.tiny_models import randomize, shape
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

TRAINED_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

# A tile is 6 x 6 patches of 7 pixels, which become 9 tokens. An image has up to 3 x 3 crops.
TILE = 42
TOKENS_PER_TILE = 9
PROCESSOR = {
    "size": {"longest_edge": 3 * TILE},
    "max_image_size": {"longest_edge": TILE},
    "image_mean": [0.48, 0.45, 0.4],
    "image_std": [0.26, 0.3, 0.28],
}
VISION = {
    "hidden_size": 51,
    "intermediate_size": 77,
    "num_attention_heads": 3,
    "num_hidden_layers": 2,
    "image_size": TILE,
    "patch_size": 7,
}
SPECIAL_TOKENS = [
    *("<|endoftext|>", "<|im_start|>", "<end_of_utterance>"),
    *("<global-img>", "<fake_token_around_image>", "<image>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
]
IMAGE_TOKEN = SPECIAL_TOKENS.index("<image>")
VOCABULARY = len(SPECIAL_TOKENS) + 256 + 1
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<end_of_utterance>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def make_tokenizer():
    """Bytes, and one merge: the blank line after an image's crops is a single token."""
    level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokens = [*SPECIAL_TOKENS, *sorted(level.alphabet()), "ĊĊ"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = level
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end_of_utterance>", pad_token="<|endoftext|>"
    )


def save_processor(folder, **changes):
    processor = transformers.Idefics3Processor(
        Idefics3ImageProcessorPil(**PROCESSOR | changes),
        make_tokenizer(),
        image_seq_len=TOKENS_PER_TILE,
        chat_template=CHAT_TEMPLATE,
    )
    processor.save_pretrained(folder)
    return processor


def load_processor(folder):
    """On Pillow: transformers' other one, on torchvision, resizes in floating point."""
    return transformers.Idefics3Processor.from_pretrained(folder, backend="pil")


def save_vlm(folder, model_type="idefics3", seed=0):
    """A whole folder. `model_type` may also be "smolvlm", which SmolVLM2 has."""
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    text = {"model_type": "llama", "vocab_size": VOCABULARY, "num_hidden_layers": 2} | ids
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text | shape(45, 67, 3, 1, 14) | {"max_position_embeddings": 1024},
        vision_config=dict(VISION),
        image_token_id=IMAGE_TOKEN,
        scale_factor=2,
        pad_token_id=0,
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    randomize(model)
    model.save_pretrained(folder)
    save_processor(folder)
    return model


def load_vlm(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def random_image(width, height, seed=0):
    """Blocks of colour, which survive shrinking, under noise, which shows any slip in resizing."""
    random = np.random.default_rng([width, height, seed])
    blocks = Image.fromarray(random.integers(0, 256, (5, 5, 3), dtype=np.uint8))
    pixels = np.asarray(blocks.resize((width, height), Image.Resampling.NEAREST))
    noisy = pixels + random.integers(-60, 60, pixels.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def reference_scores(model, processor, text, images, output=()):
    """The prompt's ids, and the log-probability of each token of it and `output` but the first."""
    inputs = processor(text=text, images=[images], return_tensors="pt")
    prompt = inputs["input_ids"][0].tolist()
    tokens = torch.tensor(prompt + list(output))
    with torch.no_grad():
        logits = model(input_ids=tokens[None, :-1], pixel_values=inputs["pixel_values"]).logits[0]
    return prompt, logits.double().log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
