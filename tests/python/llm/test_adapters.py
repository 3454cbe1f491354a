"""LoRA adapters through LLM."""

import contextlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import tiny_adapters, tiny_models
from support.llm import PROMPTS, run, scores, script

from lockstep import LLM, InvalidArgument, SamplingParams, digest
from lockstep.lora.request import LoRARequest

PARAMS = SamplingParams(seed=7, max_tokens=6, ignore_eos=True, logprobs=0)
NAMES = ["attention", "all-linear", "regex"]


def sample(llm, request):
    (output,) = llm.generate(PROMPTS[1], PARAMS, use_tqdm=False, lora_request=request)
    return scores(output.outputs[0])


def versions(llm):
    return {name: adapter["version"] for name, adapter in llm.adapters().items()}


@pytest.fixture(scope="module")
def base(a):
    return tiny_models.load_model(a.folder)


@pytest.fixture(scope="module")
def folder(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    tiny_adapters.save_adapters(base, folder, {name: tiny_adapters.CONFIGS[name] for name in NAMES})
    return folder


@pytest.fixture(scope="module")
def wanted(a, folder):
    """What each adapter, and None, gives on one rank that has had them from its start."""
    with LLM(a.folder, lora_modules={name: folder / name for name in NAMES}) as llm:
        found = {name: sample(llm, name) for name in [None, *NAMES]}
    assert len(set(map(str, found.values()))) == len(found)
    return found


def test_a_vllm_script_matches_peft(a, base, folder):
    options = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 64, "dtype": "float32"}
    with LLM(a.folder, **options) as llm:
        found = sample(llm, LoRARequest("mine", 1, str(folder / "all-linear")))
    tokens, values = map(list, zip(*found, strict=True))
    adapted = tiny_adapters.load_adapted(base, folder / "all-linear")
    logprobs = tiny_models.logits_of(adapted, PROMPTS[1] + tokens[:-1]).log_softmax(-1)[-6:]
    assert (logprobs[range(6), tokens] - torch.tensor(values)).abs().max() < 1e-4


def test_one_request_for_each_prompt(llm, folder, wanted):
    names = ["regex", None, "attention", "regex"]
    requests = [name and LoRARequest(name, 1 + NAMES.index(name), folder / name) for name in names]
    for _ in range(2):
        outputs = llm.generate([PROMPTS[1]] * 4, PARAMS, use_tqdm=False, lora_request=requests)
        assert [scores(output.outputs[0]) for output in outputs] == [wanted[n] for n in names]
        assert [output.outputs[0].adapter_version for output in outputs] == [1, 0, 1, 1]


def test_a_request_loads_again_for_another_id_or_path(llm, folder, wanted, tmp_path):
    mine = shutil.copytree(folder / "attention", tmp_path / "mine")
    assert sample(llm, LoRARequest("x", 1, mine)) == wanted["attention"]
    shutil.copytree(folder / "regex", mine, dirs_exist_ok=True)
    assert sample(llm, LoRARequest("x", 1, mine)) == wanted["attention"]
    assert sample(llm, LoRARequest("x", 2, mine)) == wanted["regex"]
    shutil.copytree(folder / "attention", mine, dirs_exist_ok=True)
    assert sample(llm, LoRARequest("x", 2, mine, load_inplace=True)) == wanted["attention"]
    assert sample(llm, LoRARequest("x", 2, folder / "regex")) == wanted["regex"]
    llm.remove_adapter("x")
    assert sample(llm, LoRARequest("x", 2, folder / "regex")) == wanted["regex"]
    assert versions(llm) == {"x": 5}


def test_a_trainers_tensors_replace_a_folder_across_sleep(llm, base, folder, wanted):
    request = LoRARequest("x", 1, folder / "attention")
    assert sample(llm, request) == wanted["attention"]
    trained = tiny_adapters.load_adapted(base, folder / "all-linear")
    config = trained.peft_config["default"]
    llm.sleep()
    assert llm.update_adapter("x", trained.state_dict(), config) == 2
    llm.wake_up()
    assert sample(llm, request) == sample(llm, "x") == wanted["all-linear"]

    matrices = [(name, value) for name, value in trained.named_parameters() if "lora_" in name]
    with pytest.raises(InvalidArgument, match="lora_B"):
        llm.update_adapter("x", matrices[:-1], config)
    with pytest.raises(InvalidArgument, match="DoRA"):
        llm.update_adapter("x", matrices, config.to_dict() | {"use_dora": True})
    assert versions(llm) == {"x": 2}
    assert llm.update_adapter("x", iter(matrices), config.to_dict()) == 3
    assert sample(llm, "x") == wanted["all-linear"]
    assert llm.load_adapter("x", folder / "regex") == 4
    assert sample(llm, LoRARequest("x")) == wanted["regex"]


def test_a_trainers_patterns_count_in_their_own_order(llm, base):
    def sample_with(alphas):
        config = {"target_modules": ["q_proj", "v_proj"], "alpha_pattern": alphas}
        trained = tiny_adapters.adapt(base, **config)
        llm.update_adapter("x", trained.state_dict(), trained.peft_config["default"])
        return sample(llm, "x")

    overlapping = sample_with({"v_proj": 1, ".*_proj": 9})
    assert overlapping == sample_with({"q_proj": 9, "v_proj": 1})
    assert overlapping != sample_with({".*_proj": 9, "v_proj": 1})


def test_max_cpu_loras_evicts_only_what_is_unused_and_can_come_back(a, folder, wanted):
    with LLM(a.folder, max_cpu_loras=1, lora_modules=[f"kept={folder}/regex"]) as llm:

        def check(name):
            assert sample(llm, LoRARequest(name, 1, folder / name)) == wanted[name]

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(check, NAMES * 6))
        check("attention")
        assert list(llm.adapters()) == ["attention", "kept"]


def test_threads_that_share_a_name_each_get_their_own_adapter(llm, folder, wanted):
    def check(name):
        request = LoRARequest("policy", 1 + NAMES.index(name), folder / name)
        for _ in range(8):
            outputs = llm.generate([PROMPTS[1]] * 20, PARAMS, False, lora_request=request)
            assert [scores(output.outputs[0]) for output in outputs] == [wanted[name]] * 20

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, NAMES))


def test_a_request_fails_if_another_folder_takes_its_name_first(llm, folder):
    def replace(**_):  # The bar is made after the adapter is loaded, and before the requests go.
        llm.load_adapter("x", folder / "regex")
        return contextlib.nullcontext()

    request = LoRARequest("x", 1, folder / "attention")
    (output,) = llm.generate(PROMPTS[1], PARAMS, replace, lora_request=request, return_errors=True)
    assert f'"x" has been loaded from {folder}/regex since' in output.error


def test_a_thread_with_an_open_update_does_not_wait_for_the_adapters_users(llm, a, folder):
    def use():
        bar = lambda **_: submitting.set() or contextlib.nullcontext()  # noqa: E731
        llm.generate(PROMPTS[1], PARAMS, bar, lora_request=first)

    first, submitting = LoRARequest("x", 1, folder / "regex"), threading.Event()
    sample(llm, first)
    with ThreadPoolExecutor(1) as pool, llm.weight_update() as update:
        pool.submit(use)
        submitting.wait()
        with pytest.raises(InvalidArgument, match="would wait for itself"):
            sample(llm, LoRARequest("x", 2, folder / "attention"))
        update.put(*next(iter(a.tensors.items())))


def test_a_child_that_is_forked_while_an_adapter_loads_gets_an_error(a, folder):
    source = """
        import os, signal, sys, threading, time
        from lockstep import LLM, Error, LoRARequest

        llm = LLM(sys.argv[1])
        def generate():
            llm.generate([[5]], use_tqdm=False, lora_request=LoRARequest("x", 1, sys.argv[2]))

        with llm.weight_update() as update:
            threading.Thread(target=generate, daemon=True).start()
            time.sleep(0.5)  # Its load waits for the update.
            if (child := os.fork()) == 0:
                signal.alarm(60)
                try:
                    generate()
                except Error as error:
                    print(error)
                os._exit(0)
            os._exit(os.waitpid(child, 0)[1])
    """
    assert "fork" in run(*script(source, a.folder, folder / "regex")).stdout


def test_the_digest_is_of_a_peft_models_state_dict(llm, a, base, folder):
    trained = tiny_adapters.load_adapted(base, folder / "all-linear")
    tensors, config = trained.state_dict(), trained.peft_config["default"]
    llm.load_adapter("x", folder / "all-linear")
    assert llm.weights_digest() == digest(tensors, adapters={"x": (tensors, config)})
    assert llm.weights_digest().startswith(a.digest + "+")


def test_adapters_are_in_the_memory_plan(a, base, tmp_path):
    tiny_adapters.adapt(base, r=4096, target_modules="all-linear").save_pretrained(tmp_path / "x")
    size = (tmp_path / "x/adapter_model.safetensors").stat().st_size // 2  # In bfloat16.
    options = {"gpu_memory_utilization": 0.01, "max_num_seqs": 2**16}
    with LLM(a.folder, lora_modules={"x": tmp_path / "x"}, **options) as llm:
        plan, (rank,) = llm.plan(), llm.plan()["ranks"]
    assert 0.99 * size < rank["adapter_bytes"] < 1.5 * size
    fixed = rank["weight_bytes"] + rank["scratch_bytes"] + rank["adapter_bytes"]
    cache = plan["kv_cache_tokens"] * rank["kv_bytes_per_token"]
    assert 0 <= 0.01 * plan["available_bytes"] - fixed - cache < size / 2


def test_bad_requests(llm, folder, wanted):
    twins = [LoRARequest("x", 1, folder / "regex"), LoRARequest("x", 2, folder / "attention")]
    for request, cause in [
        ("unknown", "unknown"),
        ([None], "2 prompts, but 1 LoRA requests"),
        ({"lora_name": "x"}, "use a LoRARequest"),
        (LoRARequest("", 1, "x"), "name cannot be ''"),
        (twins, "need names of their own"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            llm.generate(PROMPTS, PARAMS, lora_request=request)
    with pytest.raises(InvalidArgument, match="must be a LoraConfig or a dict"):
        llm.update_adapter("x", {}, None)
    assert llm.adapters() == {} and sample(llm, None) == wanted[None]
