"""Every sample that ends is valid, as the jsonschema package sees it."""

import json
import random

import pytest

from lockstep import LLM, SamplingParams, StructuredOutputsParams

SCALARS = [
    {"type": "string"},
    {"type": "string", "minLength": 2, "maxLength": 12},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
    {"type": "string", "pattern": "ab", "maxLength": 6},
    *({"type": "string", "format": name} for name in ("date", "uuid", "ipv4")),
    {"type": "integer"},
    {"type": "integer", "minimum": -7, "exclusiveMaximum": 130},
    {"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 900},
    {"type": "number", "minimum": 0.5, "maximum": 2.25},
    {"type": "boolean"},
    {"type": ["integer", "null"], "minimum": 0, "maximum": 9},
    {"enum": ["red", "grün", '日"本', 3, None, [1], {"a": "\n"}]},
    {"const": "tab\there"},
    {"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 50}]},
    {"oneOf": [{"type": "boolean"}, {"type": "string", "maxLength": 3}]},
    {"$ref": "#/$defs/list"},
]
LINKED_LIST = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/list"}]}},
    "required": ["next"],
    "additionalProperties": False,
}
NAMES = ["name", "age", "city", "tags", "größe", "a b", 'q"', "$ref"]


def random_object(draw, depth):
    names = draw.sample(NAMES, draw.randint(1, 3))
    return {
        "type": "object",
        "properties": {name: random_schema(draw, depth - 1) for name in names},
        "required": [name for name in names if draw.random() < 0.8],
        "additionalProperties": draw.choice([False, False, False, {"type": "boolean"}]),
    }


def random_schema(draw, depth):
    def part():
        return random_schema(draw, depth - 1)

    match draw.randrange(10) if depth > 0 else None:
        case 0:
            return random_object(draw, depth)
        case 1:
            least = draw.randint(0, 2)
            return {"type": "array", "items": part(), "minItems": least, "maxItems": least + 1}
        case 2:
            return {"type": "array", "prefixItems": [part(), part()], "items": False}
        case 3:
            return {"anyOf": [part(), part()]}
        case 4:
            keys = {"patternProperties": {"^x[0-9]$": part()}, "additionalProperties": False}
            return {"type": "object", "minProperties": 1, "maxProperties": 2} | keys
    return draw.choice(SCALARS)


def count_valid(llm, jsonschema, schemas, **sampling):
    """Of ten samples for each of that many schemas, those that end. All of them must be valid."""
    draw = random.Random(0)
    wanted = [random_object(draw, 3) | {"$defs": {"list": LINKED_LIST}} for _ in range(schemas)]
    chats = [
        [{"role": "user", "content": f"Write short JSON with {', '.join(schema['properties'])}."}]
        for schema in wanted
    ]
    params = [
        SamplingParams(n=10, seed=i, structured_outputs=StructuredOutputsParams(schema), **sampling)
        for i, schema in enumerate(wanted)
    ]
    ended = 0
    for schema, output in zip(wanted, llm.chat(chats, params, use_tqdm=False), strict=True):
        kind = jsonschema.Draft202012Validator
        validator = kind(schema, format_checker=kind.FORMAT_CHECKER)
        for sample in output.outputs:
            if sample.finish_reason == "stop":
                validator.validate(json.loads(sample.text))
                ended += 1
    print(f"{ended} of {10 * schemas} samples ended, and all of those are valid")
    return ended


def test_a_random_models_samples_are_valid(llm, jsonschema):
    # It would hardly ever close a string by itself.
    closing = {llm.tokenize(text)[0]: 9.0 for text in ('"', '",', '"}')}
    assert count_valid(llm, jsonschema, 20, max_tokens=150, logit_bias=closing) >= 150


@pytest.mark.long
def test_1000_samples_of_the_trained_model_are_valid(default_model, jsonschema):
    with LLM(default_model) as trained:
        assert count_valid(trained, jsonschema, 100, max_tokens=128) >= 700
