"""Published chat templates, and the pieces of conversations."""

from huggingface_hub import snapshot_download
from support.environments import folder_of

# TRL ships the templates of many published models. It is never imported.
TEMPLATES = folder_of("trl") / "trl/chat_templates"

WEATHER = {
    "name": "weather",
    "description": "The weather in a <city>, in °C.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Such as 'Zürich'"},
            "days": {"type": "array", "items": {"type": "number"}, "description": "From today"},
            "unit": {"type": "string", "enum": ["C", "F"], "default": "C", "description": "Unit"},
        },
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": WEATHER}]


def text_files_of(repository):
    """A folder with the tokenizer, the chat template and the config of a published model."""
    return snapshot_download(
        repository, allow_patterns=["tokenizer*.json", "*config.json", "special*.json", "*.jinja"]
    )


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(arguments):
    function = {"name": "weather", "arguments": arguments}
    return {"id": "call12345", "type": "function", "function": function}
