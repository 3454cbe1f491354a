"""The same sampling fields and control arguments, through every front end."""

import json
import random

import pytest
from support import cli, llm
from support.server import lasting, serving
from support.worded_model import save_worded_model

from lockstep import LLM, InvalidArgument, SamplingParams

END_OF_TEXT, IM_START, IM_END, A = 0, 1, 2, 81
SGLANG_NAMES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "include_stop_str_in_output": "no_stop_trim",
}

# It answers each line of [method, keywords] with one of [result, error].
VERL_ENGINE = """
    import json, sys
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    import lockstep

    dist.init_process_group("gloo")
    engine = lockstep.VerlEngine(init_device_mesh("cpu", (1,)), model_path=sys.argv[1])
    for line in sys.stdin:
        method, keywords = json.loads(line)
        try:
            print(json.dumps([getattr(engine, method)(**keywords), None]), flush=True)
        except lockstep.Error as error:
            print(json.dumps([None, str(error)]), flush=True)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory, default_model):
    """Only its tokenizer knows IM_END as an EOS, and its sampling settings are for chats alone."""
    folder = tmp_path_factory.mktemp("model")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1}))
    return save_worded_model(folder, default_model, eos_token_id=END_OF_TEXT)


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--enable-control") as running:
        yield running


@pytest.fixture(scope="module")
def offline(model):
    with LLM(model) as engine:
        yield engine


@pytest.fixture(scope="module")
def verl(model):
    def call(method, **keywords):
        print(json.dumps([method, keywords]), file=process.stdin, flush=True)
        line = process.stdout.readline()
        assert line, process.stderr.read()
        result, error = json.loads(line)
        if error is not None:
            raise InvalidArgument(error)
        return result

    with llm.ranks(1, VERL_ENGINE, model) as (process,):
        yield call


def post(server, path, body):
    with server.response("POST", path, body) as response:
        reply = json.load(response)
    if response.status != 200:
        raise InvalidArgument(reply["message"])
    return reply


def outcome(call, *arguments, **keywords):
    """The result, or the error's text."""
    try:
        return call(*arguments, **keywords)
    except InvalidArgument as error:
        return str(error)


def ending(sample):
    return sample["token_ids"], sample["text"], sample["finish_reason"]


def sglang_ending(reply):
    return reply["output_ids"], reply["text"], reply["meta_info"]["finish_reason"]["type"]


@pytest.fixture(scope="module")
def everywhere(model, server, offline, verl):
    """Takes a list of sampling fields, and gives for each what the front ends make of "Hello"."""

    def renamed(fields):
        return {SGLANG_NAMES.get(name, name): value for name, value in fields.items()}

    def in_python(fields):
        (sample,) = offline.generate("Hello", SamplingParams(**fields), use_tqdm=False)[0].outputs
        return sample.token_ids, sample.text, sample.finish_reason

    def in_verl(fields):
        return sglang_ending(verl("generate", prompt="Hello", sampling_params=renamed(fields)))

    def as_sglang(fields):
        body = {"text": "Hello", "sampling_params": renamed(fields)}
        return sglang_ending(post(server, "/generate", body))

    def as_openai(fields):
        body = {"prompt": "Hello", "return_token_ids": True} | fields
        return ending(post(server, "/v1/completions", body)["choices"][0])

    def run(requests, status=0):
        requests = [{"max_tokens": 4} | fields for fields in requests]
        rows = [{"prompt": "Hello"} | fields for fields in requests]
        return [
            [row["error"] if "error" in row else ending(row["outputs"][0])]
            + [outcome(call, fields) for call in (in_python, in_verl, as_sglang, as_openai)]
            for fields, row in zip(
                requests, cli.generate(rows, "-m", model, status=status), strict=True
            )
        ]

    return run


def always(token):
    return {"logit_bias": {str(token): 100}}


def test_each_stop_rule(everywhere):
    keeps = {"include_stop_str_in_output": True}
    shows = {"skip_special_tokens": False}
    cases = [
        (always(IM_END), ([IM_END], "", "stop")),
        (always(IM_END) | {"ignore_eos": True}, ([IM_END] * 4, "", "length")),
        (always(END_OF_TEXT) | keeps | shows, ([END_OF_TEXT], "<|endoftext|>", "stop")),
        (always(END_OF_TEXT) | keeps, ([END_OF_TEXT], "", "stop")),
        (always(END_OF_TEXT) | shows, ([END_OF_TEXT], "", "stop")),
        (always(A) | {"stop_token_ids": [A]}, ([A], "", "stop")),
        (always(A) | {"stop_token_ids": [A]} | keeps, ([A], "a", "stop")),
        (always(IM_START) | {"stop": "<|im_start|>"}, ([IM_START], "", "stop")),
        (always(IM_START) | {"stop": "<|im_start|>" * 2}, ([IM_START] * 2, "", "stop")),
        (always(IM_START) | {"stop": "|"}, ([IM_START] * 4, "", "length")),
    ]
    results = everywhere([fields for fields, _ in cases])
    assert results == [[expected] * 5 for _, expected in cases]
    (masked,) = everywhere([always(IM_END) | {"min_tokens": 2, "seed": 1}])
    assert [tokens.index(IM_END) for tokens, *_ in masked] == [2] * 5


def test_ignore_eos_turns_off_the_stop_ids_only_as_in_sglang(everywhere):
    (results,) = everywhere([always(A) | {"stop_token_ids": [A], "ignore_eos": True}])
    assert [len(tokens) for tokens, *_ in results] == [1, 1, 4, 4, 1]


def test_random_fields_give_one_sample(everywhere):
    choices = {
        "temperature": [0, 0.5, 1, 3],
        "top_p": [0.3, 1],
        "top_k": [-1, 0, 5, 7.0],
        "min_p": [0, 0.2],
        "max_tokens": [2, 9],
        "min_tokens": [0, 2],
        "stop": ["e", ["in", " a"], []],
        "repetition_penalty": [0.5, 2],
        "presence_penalty": [-2, 1.5],
        "frequency_penalty": [-2, 0.1],
        "logit_bias": [{}, {str(A): 9, str(IM_END): 9}, {str(A): 9, "7": -float("inf")}],
        "include_stop_str_in_output": [True, False, None],
        "skip_special_tokens": [True, False],
    }
    rng = random.Random(0)
    requests = [
        {name: rng.choice(choices[name]) for name in rng.sample(list(choices), 6)} | {"seed": seed}
        for seed in range(30)
    ]
    results = everywhere(requests)
    assert results == [[found[0]] * 5 for found in results]
    assert len({str(found[0]) for found in results}) > 20


def test_the_seed_minus_one_is_none_under_vllms_name(everywhere, verl):
    for found in zip(*everywhere([{"seed": -1}] * 3), strict=True):
        assert len(set(map(str, found))) == 3
    params = {"sampling_seed": -1, "max_new_tokens": 4}
    first, second = verl("generate", prompt=["Hello"] * 2, sampling_params=params)
    assert first["output_ids"] == second["output_ids"]


def test_a_bad_field_gets_one_message(everywhere):
    cases = [
        ({"top_p": 2}, "top_p is 2; it must be above 0 and at most 1"),
        ({"top_k": "3"}, 'top_k: expected an integer, not "3"'),
        ({"ignore_eos": "no"}, 'ignore_eos: expected true or false, not "no"'),
        ({"stop": [1]}, "stop: expected a string, not 1"),
        ({"logit_bias": {"a": 1}}, 'logit_bias: expected an integer, not "a"'),
        ({"stop_token_ids": [49152]}, "49152 in stop_token_ids is out of range"),
    ]
    results = everywhere([fields for fields, _ in cases], status=1)
    for (_, cause), messages in zip(cases, results, strict=True):
        assert all(cause in message for message in messages), messages


def test_sglangs_front_ends_take_the_same_calls(server, verl):
    def scores(reply):
        return {name: value for name, value in reply["meta_info"].items() if "logprobs" in name}

    def both(params, **call):
        call |= {"input_ids": [4, 5, 6], "sampling_params": {"seed": 1, "max_tokens": 2} | params}
        found = scores(verl("generate", **call))
        assert scores(post(server, "/generate", call)) == found
        return found

    usual = both({}, return_logprob=1, top_logprobs_num=2, logprob_start_len=1)
    assert [len(values) for values in usual.values()] == [2] * 4
    assert both({"logprobs": 2, "prompt_logprobs": 2, "prompt_logprobs_start": 1}) == usual
    assert both({"spaces_between_special_tokens": False, "custom_params": {}}) == {}
    assert post(server, "/generate", {"input_ids": []}) == verl("generate", input_ids=[]) == []


SEEDED = {"sampling_seed": 3, "max_new_tokens": 5, "temperature": 0.7}
SCORED = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [7, 9]}
CALLS = [
    {"prompt": "Hello", "sampling_params": SEEDED},
    {"prompt": ["Hello"], "sampling_params": SEEDED | {"logit_bias": {"2": 100}}},
    {"prompt": "Hello", "sampling_params": SEEDED | {"n": 2}, **SCORED},
    {"input_ids": [4, 5, 6], "sampling_params": {"max_new_tokens": 0}, "logprob_start_len": 0}
    | SCORED,
    {
        "input_ids": [[4, 5, 6, 7], [8, 9]],
        "sampling_params": [
            SEEDED | {"logit_bias": {"9": 100}, "stop_token_ids": [9], "min_new_tokens": 2},
            SEEDED | {"logit_bias": {"81": 100}, "stop": "aa", "no_stop_trim": True},
        ],
        "return_logprob": [True, False],
        "logprob_start_len": [1, None],
        "token_ids_logprob": [[3], None],
    },
]


def test_generate_gives_verl_engines_replies(server, verl):
    expected = [verl("generate", **call) for call in CALLS]
    assert lasting([server.client.generate(**call) for call in CALLS]) == lasting(expected)
    assert [reply["meta_info"]["finish_reason"]["matched"] for reply in expected[-1]] == [9, "aa"]


def test_control_arguments(server, offline, verl):
    for bad, cause in [
        ({"tags": ["cache"]}, 'a tag is "cache"; it must be one of weights, kv_cache'),
        ({"level": "deep"}, 'level: expected an integer, not "deep"'),
        ({"level": 3}, "3"),
    ]:
        assert outcome(offline.sleep, **bad) == outcome(post, server, "/sleep", bad)
        assert cause in outcome(offline.sleep, **bad)
    assert "one of weights, kv_cache" in outcome(verl, "release_memory_occupation", tags=["cache"])

    # One tag needs no list, and an empty list names all memory.
    offline.sleep(1, "kv_cache", running="wait")
    post(server, "/sleep", {"tags": "kv_cache", "mode": "wait"})
    verl("release_memory_occupation", tags="kv_cache")
    assert offline.is_sleeping() and server.client.is_sleeping()
    assert "asleep" in outcome(verl, "generate", input_ids=[5])
    offline.wake_up([])
    post(server, "/wake_up", {"tags": []})
    verl("resume_memory_occupation", tags=[])
    assert not offline.is_sleeping() and not server.client.is_sleeping()
    assert verl("generate", input_ids=[5], sampling_params={"max_new_tokens": 1})["output_ids"]
