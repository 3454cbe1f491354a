"""Structured output, tools, images and distillation, on tiny models."""

import re
from pathlib import Path

import trl
from datasets import Dataset
from harness import GIVEN, make_trainer, run_checks, train
from support.tiny_vlm import load_processor, random_image
from transformers import AutoTokenizer

MODES = ("colocate", "server")


def check_structured_output_has_no_gap():
    regex = "[0-9]{2}-[a-f]"
    given = {"vllm_structured_outputs_regex": regex, "top_k": 50, "max_completion_length": 8}
    runs = [train(make_trainer(mode, align=True, **given)) for mode in MODES]
    assert runs[0] == runs[1] and runs[0].gaps == runs[1].gaps == [0, 0]
    tokenizer = AutoTokenizer.from_pretrained(GIVEN["model"])
    texts = tokenizer.batch_decode(runs[0].completions[0], skip_special_tokens=True)
    assert all(re.fullmatch(regex, text) for text in texts) and len(set(texts)) > 1, texts


def check_a_tool_loop_has_no_gap():
    seen = []

    def double(x: int) -> int:
        """Doubles a number.

        Args:
            x: The number.
        """
        seen.append(x)
        return 2 * x

    call = r'<tool_call>\n\{"name": "double", "arguments": \{"x": [1-9]\}\}\n</tool_call>'
    given = {"vllm_structured_outputs_regex": call, "top_k": 50, "max_completion_length": 256}
    runs = []
    for mode in MODES:
        tokenizer = AutoTokenizer.from_pretrained(GIVEN["model"])
        template = Path(trl.__file__).with_name("chat_templates") / "qwen3.jinja"
        tokenizer.chat_template = template.read_text()
        trainer = make_trainer(
            mode,
            chat=True,
            align=True,
            max_steps=1,
            max_tool_calling_iterations=1,
            arguments={"tools": [double], "processing_class": tokenizer},
            **given,
        )
        runs.append(train(trainer))
    assert runs[0] == runs[1] and runs[0].gaps == runs[1].gaps == [0]
    assert len(runs[0].completions) == 2 and len(seen) == 8


def check_distillation_trains():
    teacher = {"teacher_model": GIVEN["teacher"], "reward_funcs": None}
    runs = [
        train(make_trainer(mode, kind="Distillation", num_generations=None, arguments=teacher))
        for mode in MODES
    ]
    assert runs[0] == runs[1] and len(set(runs[0].digests)) == 3


def check_images():
    question = [{"role": "user", "content": "a b"}]
    rows = {"prompt": [question] * 4, "image": [random_image(30, 20, seed) for seed in range(4)]}
    runs = []
    for mode in MODES:
        given = {
            "train_dataset": Dataset.from_dict(rows),
            "processing_class": load_processor(GIVEN["model"]),
        }
        # TRL bans the image token when it samples but not when it scores, which is a gap too.
        unbanned = {"logit_bias": {}}
        runs.append(train(make_trainer(mode, arguments=given, generation_kwargs=unbanned)))
    assert runs[0] == runs[1] and len(set(runs[0].digests)) == 3
    assert all(gap < 1e-3 for gap in runs[0].gaps), runs[0].gaps


if __name__ == "__main__":
    run_checks(globals())
