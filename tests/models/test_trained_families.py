"""The families of which a small trained model can be had, against transformers."""

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from support.reference import check_chats, run_chats

MODELS = [
    "ibm-granite/granite-4.0-350m",
    "ibm-granite/granite-3.3-2b-instruct",
    "HuggingFaceTB/SmolLM3-3B",
]


@pytest.mark.long
@pytest.mark.serial
@pytest.mark.parametrize("name", MODELS)
def test_chats_in_float32(name):
    folder = snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.safetensors"])
    rows = run_chats(folder, "--dtype", "float32", "--max-model-len", 2048, timeout=900)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    check_chats(name, folder, reference, rows)
