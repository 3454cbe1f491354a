"""lm-eval against the server. tests/python/trl does the same with TRL."""

import json

import pytest
from support import cli
from support.paths import LONG
from support.server import serving

QUESTIONS = [
    ("The capital of France is", ["Paris", "a small town near Kraków"]),
    ("One, two, three,", ["four, five", "日本語 🙂"]),
    ("Water freezes at zero degrees", ["Celsius", "of freedom"]),
    ("Roses are red, violets are", ["blue", "mostly found in the shade of tall trees"]),
][: 4 if LONG else 2]


def write_tasks(folder):
    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS]
    (folder / "rows.jsonl").write_text(cli.to_jsonl(rows))
    source = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder)}
    common = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    until = {"until": ["\n", "."], "max_gen_toks": 8, "do_sample": False}
    tasks = {
        "multiple_choice": {"doc_to_text": "question", "doc_to_choice": "choices"}
        | {"doc_to_target": 0},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "question"},
        "generate_until": {"doc_to_text": "question", "doc_to_target": "question"}
        | {"generation_kwargs": until},
    }
    for name, fields in tasks.items():
        task = {"task": name, "output_type": name} | common | fields
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    return list(tasks)


def test_lm_eval_scores_as_its_hf_backend_does(default_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    tasks = write_tasks(tmp_path)

    def evaluate(backend, **arguments):
        manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
        results = simple_evaluate(
            backend, arguments, tasks, task_manager=manager, batch_size=3, bootstrap_iters=0
        )
        choices, rolling, texts = (
            [answer for sample in results["samples"][task] for answer in sample["filtered_resps"]]
            for task in tasks
        )
        scores, greedy = zip(*choices, strict=True)
        return [*scores, *rolling], (greedy, texts)

    scores, exact = evaluate("hf", pretrained=str(default_model), dtype="float32", device="cpu")
    assert set(exact[0]) == {True, False}
    with serving(default_model, "--dtype", "float32") as server:
        for tokenizer in ["remote", "huggingface"]:
            found, found_exact = evaluate(
                "local-completions",
                model=str(default_model),
                base_url=f"{server.url}/v1/completions",
                tokenizer_backend=tokenizer,
                num_concurrent=1 if tokenizer == "remote" else 2,
            )
            print(f"the largest gap: {max(abs(a - b) for a, b in zip(found, scores, strict=True))}")
            assert found == pytest.approx(scores, abs=1e-3)  # Even for sums of several tokens.
            assert found_exact == exact
