"""Every control call in every state, and with requests running."""

import contextlib
import random
from dataclasses import dataclass, field

import pytest
from support.llm import PROMPTS, bits, request_running, scores
from support.paths import LONG

from lockstep import LLM, EngineError, Error, InvalidArgument, NotServing, SamplingParams

TAGS = {"weights", "kv_cache"}


@dataclass
class Expected:
    """What the engine should be, kept up beside it. `serves` is None while weights are missing."""

    serves: object
    version: int = 0
    asleep: set = field(default_factory=set)


def sleep(level, tags=TAGS):
    def call(llm, state, new, running="finish"):
        llm.sleep(level, tags, running=running)
        state.asleep |= tags
        if level == 2 and "weights" in tags:
            state.serves = None

    return call


def wake_up(tags):
    def call(llm, state, new, running=None):
        llm.wake_up(tags)
        state.asleep -= tags

    return call


def update(how):
    def call(llm, state, new, running="finish"):
        how(llm, new, running)
        state.serves = new
        state.version += 1
        state.asleep -= {"weights"}

    return call


def broken_stream(llm, state, new, running="finish"):
    with pytest.raises(InvalidArgument, match="no tensor typo"):
        first = next(iter(new.tensors.items()))
        llm.update_weights(iter([first, ("typo", first[1])]), running=running)
    state.serves = None
    state.asleep -= {"weights"}


CALLS = {
    "sleep 1": sleep(1),
    "sleep 2": sleep(2),
    "sleep 2 weights": sleep(2, {"weights"}),
    "sleep 2 kv_cache": sleep(2, {"kv_cache"}),
    "batch": update(lambda llm, new, how: llm.update_weights(new.tensors, running=how)),
    "stream": update(
        lambda llm, new, how: llm.update_weights(iter(new.tensors.items()), running=how)
    ),
    "disk": update(lambda llm, new, how: llm.update_weights_from_disk(new.folder, running=how)),
    "broken stream": broken_stream,
    "wake": wake_up(TAGS),
    "wake weights": wake_up({"weights"}),
    "wake kv_cache": wake_up({"kv_cache"}),
    "reset": lambda llm, *_: llm.reset_prefix_cache(),
}
INTERRUPTING = list(CALLS)[:8]


def check(llm, state):
    assert (llm.is_sleeping(), llm.weight_version) == (bool(state.asleep), state.version)
    with contextlib.nullcontext() if state.serves else pytest.raises(NotServing):
        assert llm.weights_digest() == state.serves.digest
    with (
        pytest.raises(NotServing) if state.asleep or not state.serves else contextlib.nullcontext()
    ):
        assert bits(llm) == state.serves.bits


def restore(llm, state, version):
    CALLS["batch"](llm, state, version)
    CALLS["wake"](llm, state, version)


@pytest.mark.parametrize("first", CALLS)
def test_every_call_after_every_other(llm, a, b, first):
    state = Expected(a)
    for second in CALLS.values() if LONG else random.Random(first).sample(list(CALLS.values()), 3):
        CALLS[first](llm, state, b)
        check(llm, state)
        second(llm, state, a)
        check(llm, state)
        restore(llm, state, a)
    check(llm, state)


def continuation(version, tokens, count):
    params = SamplingParams(seed=3, max_tokens=count, ignore_eos=True, logprobs=0)
    with LLM(version.folder) as llm:
        return scores(llm.generate(PROMPTS[0] + tokens, params, False)[0].outputs[0])


@pytest.mark.parametrize("name", INTERRUPTING)
def test_running_requests_finish_or_are_aborted_under_the_old_weights(llm, a, b, name):
    state = Expected(a)
    for running, tokens, reason in (("finish", 8, "length"), ("abort", 1000, "abort")):
        version = state.version
        with request_running(llm, tokens) as request:
            CALLS[name](llm, state, b, running)
            sample = request.result(60)
        assert sample.finish_reason == reason and set(sample.token_weight_versions) == {version}
        assert scores(sample) == continuation(a, [], len(sample.token_ids))
        check(llm, state)
        restore(llm, state, a)


@pytest.mark.parametrize("name", INTERRUPTING[:-1])
def test_kept_requests_go_on_under_the_new_weights(llm, a, b, name):
    state = Expected(a)
    with request_running(llm, 200, seconds_per_token=0.05) as request:
        CALLS[name](llm, state, b, "keep")
        if state.asleep:
            restore(llm, state, b)
    sample = request.result()
    old = sample.token_weight_versions.count(0)
    assert 0 < old < 200 and sample.token_weight_versions == [0] * old + [1] * (200 - old)
    before, after = continuation(a, [], old), continuation(b, sample.token_ids[:old], 200 - old)
    assert scores(sample) == before + after


def test_a_kept_request_fails_with_its_update(llm, a, b):
    with request_running(llm, 1000) as request:
        broken_stream(llm, Expected(a), b, "keep")
        with pytest.raises(Error, match="an update failed"):
            request.result(60)


def test_other_calls_leave_a_running_request_as_it_is(llm, a):
    with request_running(llm, 200, seconds_per_token=0.05) as request:
        llm.wake_up()
        llm.reset_prefix_cache()
        check(llm, Expected(a))
        assert not request.done()
    assert scores(request.result()) == continuation(a, [], 200)


def test_shutdown_ends_a_request_that_sleeps_and_refuses_every_later_call(llm, a, b):
    with request_running(llm, 1000) as request:
        llm.sleep(2, running="keep")
        llm.shutdown()
        assert request.result(60).finish_reason == "abort"
    for call in [lambda llm, *_: bits(llm), *CALLS.values()]:
        with pytest.raises(EngineError, match="shut down"):
            call(llm, Expected(a), b)
    llm.shutdown()


def test_bad_arguments_change_nothing(llm, a):
    for call, message in [
        (lambda: llm.sleep(3), "1 or 2"),
        (lambda: llm.sleep(tags=["cache"]), "one of weights, kv_cache"),
        (lambda: llm.sleep(running="pause"), "one of finish, abort, keep"),
        (lambda: llm.weight_update().put("name", None), "with llm.weight_update"),
        (lambda: llm.receive_weights(None), "expected a group"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            call()
    check(llm, Expected(a))
