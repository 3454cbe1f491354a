"""Samples from an engine, and scores the same tokens with an aligned trainer."""

from dataclasses import dataclass

import torch

import lockstep
from lockstep import SamplingParams

SAMPLING = {"n": 2, "seed": 3, "max_tokens": 6, "ignore_eos": True, "logprobs": 0}


@dataclass
class Sample:
    prompt: list
    tokens: list
    logprobs: torch.Tensor
    masks: list | None = None

    @property
    def ids(self):
        return self.prompt + self.tokens


def sample(llm, prompts, lora_request=None, **sampling):
    params = SamplingParams(**SAMPLING | sampling)
    outputs = llm.generate(prompts, params, use_tqdm=False, lora_request=lora_request)
    return [
        Sample(
            list(output.prompt_token_ids),
            list(own.token_ids),
            torch.tensor(
                [at[t].logprob for t, at in zip(own.token_ids, own.logprobs, strict=True)]
            ),
            own.sampling_mask,
        )
        for output in outputs
        for own in output.outputs
    ]


def batch_of(samples, padding="right"):
    """The arguments of token_logprobs. `padding` is "left", "right" or "packed"."""
    columns = {
        "input_ids": [torch.tensor(s.ids) for s in samples],
        "mask": [torch.arange(len(s.ids)) >= len(s.prompt) for s in samples],
    }
    if padding == "packed":
        columns["position_ids"] = [torch.arange(len(s.ids)) for s in samples]
        return {name: torch.cat(rows)[None] for name, rows in columns.items()}
    columns["attention_mask"] = [torch.ones(len(s.ids), dtype=torch.long) for s in samples]
    pad = torch.nn.utils.rnn.pad_sequence
    return {name: pad(rows, True, padding_side=padding) for name, rows in columns.items()}


def score(model, samples, padding="right", **options):
    batch = batch_of(samples, padding)
    return lockstep.token_logprobs(model, **batch, **options).logprobs[batch["mask"]]


def assert_same_bits(model, samples, padding="right", **options):
    """Returns the trainer's log-probabilities, which have gradients."""
    found, wanted = score(model, samples, padding, **options), [s.logprobs for s in samples]
    assert found.requires_grad
    assert torch.equal(found, torch.cat(wanted)), (found - torch.cat(wanted)).abs().max()
    return found
