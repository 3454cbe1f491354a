"""vLLM's routes for weights, and the trainer's class that calls them."""

import pytest
import torch
from support.processes import children
from support.server import serving
from support.slime import receiving
from support.worded_model import tiny_weights

from lockstep import InvalidArgument, NotServing, digest
from lockstep._transfer import sender as sender_module
from lockstep._transfer.sender import Sender

OLD, NEW = ({k: torch.tensor(v) for k, v in tiny_weights(seed).items()} for seed in (0, 1))


def send(sender, weights, tensors=None):
    metadata = [(name, "bfloat16", tensor.shape) for name, tensor in weights.items()]
    sender.send(metadata, tensors or weights.items())


def through_one_buffer(weights):
    """As a trainer that gathers its shards gives them."""
    buffer = torch.empty(max(tensor.numel() for tensor in weights.values()))
    for name, tensor in weights.items():
        yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor)


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(sender_module, "_BUCKET_BYTES", 1000)


@pytest.mark.parametrize("can_join", [True, False])
def test_a_sender_makes_transactions(model, can_join):
    def failing():
        yield from list(OLD.items())[:3]
        raise MemoryError

    started = receiving(model, "--tp", 2) if can_join else serving(model, "--enable-control")
    with started as server:
        client, sender = server.client, Sender(server.url, "cpu")
        send(sender, NEW, through_one_buffer(NEW))
        assert (client.weights_digest(), client.weight_version) == (digest(NEW), 1)
        norm = {"model.norm.weight": OLD["model.norm.weight"]}
        send(sender, norm)
        assert client.weights_digest() == digest(NEW | norm)

        with pytest.raises(InvalidArgument, match="twice"), sender.update():
            for _ in range(2):
                send(sender, norm)
        with pytest.raises(MemoryError):
            send(sender, OLD, failing())
        with pytest.raises(NotServing, match="gave it up"):
            client.generate("a")
        with sender.update():
            for name, tensor in OLD.items():
                send(sender, {name: tensor})
        assert (client.weights_digest(), client.weight_version) == (digest(OLD), 3)

        with pytest.raises(InvalidArgument, match=r"no tensor z\.weight"):
            send(sender, {"z.weight": torch.ones(1)})
        assert client.weights_digest() == digest(OLD)
        assert ("POST /update_weights 200" in server.log()) == can_join
        assert len(children(server.process.pid)) == int(can_join)  # Only the worker is left.


def test_trls_repeated_posts_and_its_finish_after_an_exception(model, monkeypatch):
    def twice(path, **fields):
        fields.pop("complete", None)  # TRL's own finish says nothing.
        post(path, **fields)
        return post(path, **fields)

    with receiving(model) as server:
        client, post = server.client, server.client._post
        monkeypatch.setattr(client, "_post", twice)
        channel = sender_module._Broadcasts(client, torch.device("cpu"), 0)
        pairs = list(NEW.items())
        channel.start()
        channel.put(pairs[:3])
        for _ in range(2):
            with pytest.raises(NotServing, match="the finish came, and it still lacked"):
                channel.commit()
        assert client.status() == "missing_weights"

        client.pause(running="keep")
        channel.start()
        channel.put(pairs[:3])
        channel.put(pairs[3:])
        channel.commit()
        client.resume()
        assert (client.weights_digest(), client.weight_version) == (digest(NEW), 1)
        with pytest.raises(NotServing, match="/start_weight_update"):
            channel.put(pairs[:1])
        channel.close()


def test_vllms_own_engine_is_told_what_to_call(controlled):
    info = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 3}
    body = {"init_info": info | {"packed": True}}
    message = controlled.post("/init_weight_transfer_engine", body, status=400)
    assert "lockstep.integrations.trl.enable()" in message
    assert "no group" in controlled.post("/start_weight_update", {}, status=409)
