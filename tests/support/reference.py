"""Compares the engine's log-probabilities with transformers'."""

import torch
import transformers
from support.cli import generate
from support.kernel_sets import KERNEL_SETS, using
from support.tiny_models import dense, load_model, logits_of, random_tokens

# One token, both sides of a block's edge, and more than one span of keys.
PROMPTS = [random_tokens(length, seed=length) for length in (1, 31, 33, 300)]

CONVERSATIONS = [
    [{"role": "user", "content": "Why is the sky blue?"}],
    [
        {"role": "system", "content": "Réponds en français, s'il te plaît. 😀"},
        {"role": "user", "content": "What is 1234 × 56?"},
    ],
    [{"role": "user", "content": "Continue: " + "The river runs past the old mill, and " * 60}],
    [{"role": "user", "content": "Write a Python function that reverses a list.\n\n\tThanks!"}],
]


def errors(model, rows):
    """How far each log-probability in the rows is from the model's."""
    found = []
    for row in rows:
        prompt, (output,) = row["prompt_token_ids"], row["outputs"]
        tokens = prompt + output["token_ids"]
        expected = logits_of(model, tokens[:-1]).log_softmax(-1)
        chosen = expected[torch.arange(len(tokens) - 1), tokens[1:]]
        found.append(torch.tensor(row["prompt_logprobs"][1:] + output["token_logprobs"]) - chosen)
        if "top_logprobs" in output:
            found.append((dense(output["top_logprobs"]) - expected[len(prompt) - 1 :]).flatten())
    return torch.cat(found).abs()


def run_tiny(folder, *args, **options):
    rows = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    flags = "--logprobs=-1 --prompt-logprobs 0 --max-tokens 40 --ignore-eos --seed 1".split()
    return generate(rows, "-m", folder, *flags, *args, **options)


def mean_error_of_transformers_in_bfloat16(folder, reference, rows):
    model = load_model(folder, torch.bfloat16)
    theirs = []
    for row in rows:
        prompt, (output,) = row["prompt_token_ids"], row["outputs"]
        tokens = prompt + output["token_ids"]
        logprobs = logits_of(model, tokens[:-1]).log_softmax(-1)
        chosen = logprobs[torch.arange(len(tokens) - 1), tokens[1:]].tolist()
        start = len(prompt) - 1
        scored = {"token_ids": output["token_ids"], "token_logprobs": chosen[start:]}
        if "top_logprobs" in output:
            scored["top_logprobs"] = [list(enumerate(at)) for at in logprobs[start:].tolist()]
        theirs.append(row | {"prompt_logprobs": [None, *chosen[:start]], "outputs": [scored]})
    return errors(reference, theirs).mean()


def check_bfloat16(label, folder, reference, run, kernel_sets=KERNEL_SETS):
    for kernel_set in kernel_sets:
        rows = run(env=using(kernel_set))
        ours = errors(reference, rows).mean()
        theirs = mean_error_of_transformers_in_bfloat16(folder, reference, rows)
        print(f"{label}, {kernel_set}: mean error {ours:.4f}, transformers' {theirs:.4f}")
        assert ours <= theirs


def run_chats(folder, *args, conversations=CONVERSATIONS, **options):
    rows = [{"messages": messages} for messages in conversations]
    flags = "--logprobs 0 --prompt-logprobs 0 --max-tokens 32 --seed 1".split()
    return generate(rows, "-m", folder, *flags, *args, **options)


def check_chats(label, folder, reference, rows):
    """The rows are those of run_chats on a trained model in float32."""
    worst = errors(reference, rows).max()
    print(f"{label}: largest error {worst:.1e}")
    assert worst < 1e-3

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for messages, row in zip(CONVERSATIONS, rows, strict=True):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        assert row["prompt_token_ids"] == prompt["input_ids"]
        (output,) = row["outputs"]
        assert output["text"] == tokenizer.decode(output["token_ids"], skip_special_tokens=True)
