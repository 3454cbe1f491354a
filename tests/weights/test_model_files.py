"""What an engine makes of a model's folder, at the start and in an update."""

import json
import random
import shutil
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from safetensors.numpy import save as to_bytes
from support.cli import lockstep, plan
from support.mock_hub import MockHub
from support.replicas import processes, start_command
from support.server import serving
from support.worded_model import tiny_weights

from lockstep import LLM, ModelError, digest

WEIGHTS = "model.safetensors"
DIGESTS = [digest(tiny_weights(seed)) for seed in (0, 1)]


def edit(path, change):
    content = json.loads(path.read_text()) if path.exists() else {}
    change(content)
    path.write_text(json.dumps(content))


def setting(file, **changes):
    return lambda folder: edit(folder / file, lambda content: content.update(changes))


def assert_refused(llm, folder, cause):
    before = llm.weight_version, llm.weights_digest()
    with pytest.raises(ModelError, match=cause):
        llm.update_weights_from_disk(folder)
    assert (llm.weight_version, llm.weights_digest()) == before


def test_replicas_compare_every_value_at_the_start(save):
    first, second = save(), save()
    name, tensors = "model.embed_tokens.weight", tiny_weights()
    tensors[name][31234, 7] += 1
    for cause in (None, f"{name} differs between ranks 0 and 2"):
        with processes(2) as replicas:
            for replica, folder in zip(replicas, (first, second), strict=True):
                replica.tell(start_command(folder, tensor_parallel_size=2, threads=1))
            for answer in [replica.answer() for replica in replicas]:
                assert cause in answer["error"] if cause else answer is None
        save_file(tensors, second / WEIGHTS)


def test_replicas_compare_their_templates(save):
    folders = save(), save()
    (folders[1] / "chat_template.jinja").write_text("{{ messages }}")
    with processes(2) as replicas:
        for replica, folder in zip(replicas, folders, strict=True):
            replica.tell(start_command(folder))
        for replica in replicas:
            assert "the hash of chat_template.jinja is none on rank 0" in replica.answer()["error"]


@pytest.mark.parametrize("file", [WEIGHTS, "config.json", "tokenizer.json"])
def test_a_file_that_is_open_for_writing_is_not_read(save, file):
    old, new = save(0), save(1)
    with LLM(old) as llm, open(new / file, "r+b"):
        assert_refused(llm, new, f"{file} was open for writing")
        with pytest.raises(ModelError, match=f"{file} was open for writing"):
            LLM(new)


@pytest.mark.serial
@pytest.mark.parametrize("in_place", [True, False])
def test_an_update_that_races_a_save_leaves_one_whole_version(save, in_place):
    folder, numbers = save(0), random.Random(0)
    versions = [to_bytes(tiny_weights(seed)) for seed in (0, 1)]

    def save_again(data):
        path = folder / (WEIGHTS if in_place else "draft")
        with open(path, "r+b" if in_place else "wb", buffering=0) as file:
            for start in range(0, len(data), 1 << 16):
                file.write(data[start : start + (1 << 16)])
        path.replace(folder / WEIGHTS)

    with LLM(folder, tensor_parallel_size=2, threads=1) as llm:
        for turn in range(1, 13):
            saving = threading.Timer(numbers.uniform(0, 0.04), save_again, [versions[turn % 2]])
            saving.start()
            try:
                llm.update_weights_from_disk(folder)
            except ModelError as error:
                assert "while it was being read" in str(error)
            saving.join()
            assert llm.weights_digest() in DIGESTS
        llm.update_weights_from_disk(folder)
        assert llm.weights_digest() == DIGESTS[0]


def swap_two_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["cat"], vocabulary["dog"] = vocabulary["dog"], vocabulary["cat"]


def in_tokenizer(change):
    return lambda folder: edit(folder / "tokenizer.json", change)


def writing(file):
    return lambda folder: (folder / file).write_text("{}")


DIFFERENCES = {
    "rope_theta is 5000000.0, not 10000.0": setting("config.json", rope_theta=5e6),
    'rope_type is "linear"': setting("config.json", rope_scaling={"type": "linear", "factor": 2}),
    "rms_norm_eps is 0.001": setting("config.json", rms_norm_eps=1e-3),
    "is_causal is false": setting("config.json", is_causal=False),
    r"eos_token_id is \[2, 5\], not \[2\]": setting("generation_config.json", eos_token_id=5),
    "top_k is 20, not 0": setting("generation_config.json", top_k=20),
    'is "(cat|dog)", not "(cat|dog)"': in_tokenizer(swap_two_tokens),
    "it encodes .* as": in_tokenizer(lambda tokenizer: tokenizer["model"]["merges"].reverse()),
    "its bos_token is <repo_name>": setting("tokenizer_config.json", bos_token="<repo_name>"),
    "chat template .* differs": writing("chat_template.jinja"),
    "holds an adapter beside the model": writing("adapter_config.json"),
}


def test_an_update_names_what_differs_in_the_config_or_tokenizer(save):
    old = save(0)
    with LLM(old) as llm:
        shutil.rmtree(old)
        for cause, change in DIFFERENCES.items():
            new = save(1)
            change(new)
            assert_refused(llm, new, cause)


def test_an_update_takes_a_folder_that_is_spelled_otherwise_or_has_only_weights(save):
    rope = {"rope_type": "default", "rope_theta": 1e4}
    new = save(1, rope_theta=None, rope_parameters=rope, head_dim=8, use_cache=False)
    setting("config.json", transformers_version="9", architectures=["FSDPLlamaForCausalLM"])(new)
    setting("tokenizer_config.json", pad_token="<|endoftext|>", padding_side="left")(new)
    setting("tokenizer.json")(new)
    setting("generation_config.json", eos_token_id=[2], temperature=1, use_cache=False)(new)
    bare = save(0)
    for file in bare.glob("*.json"):
        file.unlink()
    with LLM(save(0)) as llm:
        for folder, expected in ((new, DIGESTS[1]), (bare, DIGESTS[0])):
            llm.update_weights_from_disk(folder)
            assert llm.weights_digest() == expected


def test_an_update_takes_the_config_and_tokenizer_that_transformers_saves_again(save):
    import transformers

    old, new = save(0), save(1)
    transformers.AutoTokenizer.from_pretrained(old).save_pretrained(new)
    transformers.AutoConfig.from_pretrained(old).save_pretrained(new)
    assert (new / "tokenizer.json").read_text() != (old / "tokenizer.json").read_text()
    with LLM(old) as llm:
        llm.update_weights_from_disk(new)
        assert llm.weights_digest() == DIGESTS[1]


def test_an_update_takes_what_trainers_change_and_no_output_depends_on(save):
    import transformers

    old, new = save(0, vocab_size=49160), save(1, vocab_size=49160)
    for folder in (old, new):
        tensors = load_file(folder / WEIGHTS)
        embedding = tensors["model.embed_tokens.weight"]
        tensors["model.embed_tokens.weight"] = embedding[[*range(49152), *range(8)]]
        save_file(tensors, folder / WEIGHTS)
    setting("generation_config.json", do_sample=False, max_new_tokens=9)(old)
    setting("generation_config.json", max_new_tokens=9)(new)
    tokenizer = transformers.AutoTokenizer.from_pretrained(old)
    assert tokenizer.add_special_tokens({"pad_token": "<|PAD|>"}) == 1
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(new)
    with LLM(old, chat_template=tokenizer.chat_template) as llm:
        assert llm.update_weights_from_disk(new) == 1


def test_a_stale_single_file_does_not_hide_newer_shards(save):
    folder, tensors = save(0), tiny_weights(1)
    with LLM(folder) as llm:
        save_file(tensors, folder / "shard.safetensors")
        index = {"weight_map": dict.fromkeys(tensors, "shard.safetensors")}
        (folder / f"{WEIGHTS}.index.json").write_text(json.dumps(index))
        assert_refused(llm, folder, "holds two checkpoints")
        (folder / WEIGHTS).unlink()
        llm.update_weights_from_disk(folder)
        assert llm.weights_digest() == DIGESTS[1]


def test_an_adapter_beside_the_model_is_refused_at_the_start(save):
    folder = save()
    writing("adapter_config.json")(folder)
    assert "holds an adapter" in lockstep("generate", "-m", folder, "x", status=2).stderr


def test_a_token_that_only_added_tokens_json_has_is_refused(save):
    folder = save()
    edit(folder / "tokenizer_config.json", lambda config: config.pop("added_tokens_decoder"))
    setting("added_tokens.json", **{"<|im_end|>": 2})(folder)
    with LLM(folder) as llm:
        setting("added_tokens.json", **{"<new>": 49152})(folder)
        assert_refused(llm, folder, "adds the token <new>")
    with pytest.raises(ModelError, match="adds the token <new>"):
        LLM(folder)


def test_a_value_head_is_left_out(save):
    head = {"v_head.summary.weight": np.ones((1, 16), "f"), "v_head.summary.bias": np.ones(1, "f")}
    folder = save()
    save_file(tiny_weights(0) | head, folder / WEIGHTS)
    with LLM(folder) as llm:
        assert llm.weights_digest() == DIGESTS[0]
        wrapped = {f"pretrained_model.{name}": value for name, value in tiny_weights(1).items()}
        llm.update_weights(wrapped | head)
        assert llm.weights_digest() == digest(wrapped | head) == DIGESTS[1]


def test_rounding_float16_unasked_gets_a_warning(save):
    folder = save()
    save_file({name: value.astype("e") for name, value in tiny_weights().items()}, folder / WEIGHTS)
    job = ["generate", "-m", folder, "--tp", 2, "--max-tokens", 1, "x"]
    assert lockstep(*job).stderr.count("float32 keeps its values") == 1
    assert "float16" not in lockstep(*job, "--dtype", "float32").stderr


@pytest.mark.parametrize("share", [0.3, 0.9])
def test_gpu_memory_utilization_sets_the_size_of_the_cache(save, share):
    with LLM(save(), gpu_memory_utilization=share, max_num_seqs=2**20) as llm:
        sizes = llm.plan()
    (rank,) = sizes["ranks"]
    cache = sizes["kv_cache_tokens"] * rank["kv_bytes_per_token"]
    taken = cache + rank["weight_bytes"] + rank["scratch_bytes"]
    assert taken == pytest.approx(share * sizes["available_bytes"], rel=0.01)


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def hub(save, tmp_path):
    with MockHub(files_of(save(0))) as hub:
        hub.env = hub.environment(tmp_path / "home")
        yield hub


def test_an_update_by_name_never_serves_what_the_hub_has_not_confirmed(hub, save):
    with serving(hub.repo, "--enable-control", env=hub.env) as server:
        client, old = server.client, hub.commit
        assert client.model_commit == old and f"commit is {old}" in server.log()
        hub.commit, hub.files, hub.outages = "b" * 40, files_of(save(1)), [401]
        update = {"model_path": hub.repo}
        assert "HTTP 401" in server.post("/update_weights_from_disk", update, status=400)
        hub.outages = [(429, {"Retry-After": 300})]
        assert "alone for 300 s" in server.post("/update_weights_from_disk", update, status=400)
        assert (client.weight_version, client.weights_digest()) == (0, DIGESTS[0])

        hub.outages = [429]
        assert server.post("/update_weights_from_disk", update)["model_commit"] == hub.commit
        assert client.weights_digest() == DIGESTS[1]
        client.update_weights_from_disk(hub.repo, revision=old)
        assert (client.model_commit, client.weights_digest()) == (old, DIGESTS[0])
        client.update_weights(tiny_weights(1))
        assert client.model_commit is None


def test_offline_an_update_by_name_needs_a_commit(hub, monkeypatch):
    hub.refs = ["v1"]
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    with LLM(hub.repo, revision="v1") as llm:
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        with pytest.raises(ModelError, match="may be stale"):
            llm.update_weights_from_disk(hub.repo, revision="v1")
        assert llm.update_weights_from_disk(hub.repo, revision=llm.model_commit) == 1


def test_an_adapter_by_name_is_confirmed_too(hub, save, monkeypatch):
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    shapes = {"A": (2, 16), "B": (16, 2)}
    tensors = {f"{module}.lora_{letter}.weight": np.ones(shapes[letter], "f") for letter in shapes}
    config = json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}).encode()
    hub.files = {"adapter_config.json": config, "adapter_model.safetensors": to_bytes(tensors)}
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    with LLM(save()) as llm:
        llm.load_adapter("first", hub.repo)
        hub.commit = "b" * 40
        lockstep("info", "-m", save(), "--lora-modules", f"first={hub.repo}")
        hub.outages = [401]
        with pytest.raises(ModelError, match="HTTP 401"):
            llm.load_adapter("second", hub.repo)
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        llm.load_adapter("second", hub.repo)
        with pytest.raises(ModelError, match="may be stale"):
            llm.load_adapter("second", hub.repo)


def test_info_does_not_move_the_cache_on(hub):
    job = ["generate", "-m", hub.repo, "--seed", 1, "--max-tokens", 2, "x"]
    expected = lockstep(*job, env=hub.env).stdout
    hub.commit = "b" * 40
    assert hub.commit in lockstep("info", "-m", hub.repo, env=hub.env).stdout
    assert lockstep(*job, env=hub.env | {"HF_HUB_OFFLINE": "1"}).stdout == expected


def test_a_folder_has_no_revision(save):
    refusal = lockstep("info", "-m", save(), "--revision", "v1", status=2).stderr
    assert "the revision is v1" in refusal


YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}


@pytest.mark.parametrize(
    ("rope", "default"), [(YARN, 4096), ({"type": "linear", "factor": 4}, 1024)]
)
def test_a_scaled_rope_lengthens_the_context(save, rope, default):
    folder = save(max_position_embeddings=1024, rope_scaling=rope)
    assert plan(folder)["max_model_len"] == default
    assert plan(folder, "--max-model-len", 4096)["max_model_len"] == 4096
    assert "is 4096" in lockstep("info", "-m", folder, "--max-model-len", 4097, status=2).stderr
