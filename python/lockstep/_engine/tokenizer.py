"""The engine's tokenizer behind transformers' interface."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def load_tokenizer(folder: str, info: Mapping[str, Any], replaces_template: bool) -> Any:
    """Builds it from the engine's own normalizer, pre-tokenizer and other stages.

    AutoTokenizer may replace them with those of a model's class, which can give other token ids.
    """
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    file = json.loads(Path(folder, "tokenizer.json").read_bytes())
    file |= json.loads(info["stages_json"]) | {"truncation": None, "padding": None}
    tokenizer = PreTrainedTokenizerFast.from_pretrained(
        folder, tokenizer_object=Tokenizer.from_str(json.dumps(file))
    )
    if replaces_template or not tokenizer.chat_template:
        tokenizer.chat_template = info["chat_template"] or None
    return tokenizer
