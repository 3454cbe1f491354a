"""The runner of pages runs what it should, and fails when a page is wrong."""

import pytest
from support.pages import PageError, blocks_to_run, run_page


def fence(info, code):
    return f"```{info}\n{code}\n```\n\n"


def test_blocks_share_files_variables_and_ports(tmp_path):
    page = [
        fence('json title="in/port.json"', "29500"),
        fence("bash", "cd in; name=port.json"),
        fence("bash", 'cp "$name" ../copy.json'),
        fence("python", "import json, pathlib\nport = json.load(open('copy.json'))"),
        fence("text", "exit 1"),
        "<!-- not run: it needs a GPU -->\n" + fence("bash", "exit 1"),
        fence("python", "pathlib.Path('same').write_text(str(port == 29500 != 29000 + 500))"),
    ]
    run_page("".join(page), tmp_path)
    assert (tmp_path / "checkout/same").read_text() == "True"


@pytest.mark.parametrize(
    ("page", "message"),
    [
        (fence("bash", "false | cat\ntrue"), "line 1: the block ended with status 1"),
        (fence("python", "pass") + fence("python", "undefined"), "line 5: the block ended Python"),
        (fence("bash", "lockstep serve -m ./absent"), "the server did not start"),
        (fence("bash", "echo http://127.0.0.1:8000"), ":8000 may reach another program"),
        (fence("json", "{}"), "neither run nor marked"),
        ("<!-- not run: -->\n" + fence("", "true"), "neither run nor marked"),
        ("Run:\n\n    true\n", "line 3: indented code"),
    ],
)
def test_a_wrong_page_fails(page, message, tmp_path):
    with pytest.raises(PageError, match=message):
        run_page(page, tmp_path)


def test_only_the_long_tier_runs_slow_blocks():
    page = "<!-- long only: it trains -->\n" + fence("bash", "true")
    assert [len(list(blocks_to_run(page, long))) for long in (False, True)] == [0, 1]
