"""Which files and hosts an image may come from. Only servers on loopback are ever called."""

import ipaddress
import json
import random
from pathlib import Path

import pytest
from support import cli
from support.driver import running_driver
from support.image_files import saved, serving
from support.tiny_vlm import random_image

from lockstep import LLM, ImageProcessor, InvalidArgument, SamplingParams

PNG = saved(random_image(9, 9))
OUTSIDE = "leads outside the folders .* --allowed-local-media-path"
PRIVATE = "has a private address; allow it with --allowed-media-domains"


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """The working directory and two others, each with an a.png."""
    made = [tmp_path / name for name in ("work", "data", "data-secret")]
    for folder in made:
        folder.mkdir()
        (folder / "a.png").write_bytes(PNG)
    monkeypatch.chdir(made[0])
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    return made


def test_no_spelling_of_a_path_leads_outside(ours, folders):
    _, data, secret = folders
    (data / "link.png").symlink_to(secret / "a.png")
    (data / "door").symlink_to(secret)
    (secret / "alias").symlink_to(data)
    for allowed in (data, secret / "alias"):
        assert ours.decode(str(data / "a.png"), folders=[allowed]).shape == (9, 9, 3)
    for path in [
        *(secret / "a.png", secret / "missing.png", data / "../data-secret/a.png"),
        *(data / "link.png", data / "door/a.png", f"file://{data}/%2e%2e/data-secret/a.png"),
    ]:
        with pytest.raises(ours.Error, match=OUTSIDE):
            ours.decode(str(path), folders=[data])
    with pytest.raises(ours.Error, match="cannot open"):
        ours.decode(str(data / "missing/../link.png"), folders=[data])


class Visits(dict):
    """The files of a server that counts its requests."""

    count = 0

    def get(self, path):
        self.count += 1
        return super().get(path)


def test_a_refused_host_gets_no_request(ours):
    files = Visits({"/a": PNG})
    with serving(files) as url:
        by_name = url.replace("127.0.0.1", "localhost")
        for spelling in (url, by_name, url.replace("127.0.0.1", "2130706433")):
            with pytest.raises(ours.Error, match=PRIVATE):
                ours.decode(f"{spelling}/a", hosts=[])
        assert files.count == 0
        files["/moved"] = f"{by_name}/a"
        with pytest.raises(ours.Error, match="the host localhost is not among"):
            ours.decode(f"{url}/moved", hosts=["127.0.0.1"])
        assert files.count == 1
        for hosts in (["127.0.0.1", "LOCALHOST"], ["*"]):
            assert ours.decode(f"{url}/moved", hosts=hosts).shape == (9, 9, 3)


def test_behind_a_proxy_the_urls_host_counts(tmp_path):
    with serving({}) as origin, serving(relayed := Visits()) as proxy:
        relayed[f"{origin}/a"] = PNG
        relayed[f"{origin}/moved"] = f"{origin}/a".replace("127.0.0.1", "localhost")
        with running_driver("image_driver", http_proxy=proxy, no_proxy="", NO_PROXY="") as driver:
            common = {"out": tmp_path / "pixels", "folders": []}
            with pytest.raises(driver.Error, match=PRIVATE):
                driver.decode(image=f"{origin}/a", hosts=[], **common)
            with pytest.raises(driver.Error, match="the host localhost is not among"):
                driver.decode(image=f"{origin}/moved", hosts=["127.0.0.1"], **common)
            assert relayed.count == 1
            assert driver.decode(image=f"{origin}/a", hosts=["127.0.0.1"], **common) == [9, 9, 3]


def test_addresses_are_classified_as_python_does(ours):
    """Nothing is connected to: the driver only reads each number."""
    draw = random.Random(6)
    firsts = [0, 10, 100, 127, 169, 172, 192, 198, 203, 223, 224, 255]
    addresses = [
        f"{first}.{second}.1.{draw.randrange(256)}" for first in firsts for second in range(256)
    ]
    for text in [*addresses, "192.0.2.1", "198.51.100.1", "203.0.113.1"]:
        address = ipaddress.ip_address(text)
        wanted = not address.is_global or address.is_multicast
        form = draw.choice([text, f"::ffff:{text}", f"64:ff9b::{text}"])
        assert ours.driver.is_private(address=form) == wanted, form
    for text in ["::", "::1", "fe80::1", "fd00::1", "ff02::1", "2001:db8::1", "2002:7f00:1::"]:
        assert ours.driver.is_private(address=text), text
    assert not ours.driver.is_private(address="2600::1")


def asking_about(reference):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": reference}}]}]


def test_a_job_reads_images_here_and_beside_its_input(vlm, folders):
    _, data, secret = folders
    with serving({"/a": PNG}) as url:
        places = ["a.png", str(data / "a.png"), (secret / "a.png").as_uri(), f"{url}/a"]
        rows = [{"messages": asking_about(place)} for place in places]
        rows[1] = {"body": rows[1] | {"max_tokens": 1}}  # In OpenAI's batch format.
        (data / "in.jsonl").write_text(cli.to_jsonl(rows))
        job = ["generate", "-m", vlm, "--max-tokens", 1]
        cli.lockstep(*job, "-i", data / "in.jsonl", "-o", "out", status=1)
        errors = [row.get("error") for row in cli.from_jsonl(Path("out").read_text())]
        assert errors[:2] == [None, None]
        assert "leads outside" in errors[2] and "private address" in errors[3]

        wider = ["--allowed-local-media-path", secret, "--allowed-media-domains", "127.0.0.1"]
        cli.lockstep(*job, "-i", data / "in.jsonl", *wider)
        resume = [*job, "-i", data / "in.jsonl", "-o", "out", "--resume"]
        assert "allowed_media_domains was null" in cli.lockstep(*resume, *wider, status=2).stderr
        cli.lockstep(*job, "--image", places[2], "--image", places[3], "<image><image>")

        # A job that was begun before these options could read any image.
        manifest = json.loads(Path("out.resume").read_text().split("\n")[0])
        del manifest["chat_template_time"]
        Path("out.resume").write_text(json.dumps(manifest) + "\n")
        Path("out").write_text("")
        cli.lockstep(*resume)


def test_python_reads_images_under_the_working_directory(vlm, folders, monkeypatch):
    _, data, _ = folders
    chats, params = (
        [asking_about("a.png"), asking_about(f"{data}/a.png")],
        SamplingParams(max_tokens=1),
    )
    with LLM(vlm) as llm:
        here, there = llm.chat(chats, params, return_errors=True)
        assert here.error is None and "leads outside" in there.error
        with pytest.raises(InvalidArgument, match=OUTSIDE):
            llm.generate({"prompt": "<image>", "multi_modal_data": {"image": data / "a.png"}})
    with LLM(vlm, allowed_local_media_path=data) as llm:
        assert len(llm.chat(chats, params)) == 2
    monkeypatch.chdir("/")
    with pytest.raises(InvalidArgument, match=OUTSIDE):
        ImageProcessor(vlm).pixel_values(data / "a.png")
    for options in [{"allowed_local_media_path": data / "lost"}, {"allowed_media_domains": "a:80"}]:
        with pytest.raises(InvalidArgument, match=f"{next(iter(options))}: "):
            LLM(vlm, **options)
