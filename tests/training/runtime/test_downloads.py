"""The authors' weights, from a server on the loopback interface."""

import io
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from PIL import Image

from fastcrop.cli import main
from fastcrop.training import create_model, load_model, models
from fastcrop.training.backbones import VARIANTS, pretrained
from fastcrop.training.sampnet import checkpoint
from fastcrop.training.sampnet.network import SAMPNet, SAMPNetConfig
from tests.training.samples import TINY_BACKBONE, make_gaic
from tests.training.sampnet_samples import TINY_SAMPNET


def pickled(contents):
    torch.save(contents, file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Answers every address with `body`, of which it sends only the first `sent` bytes."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            self.send_response(server.status)
            self.send_header("Content-Length", len(server.body))
            self.end_headers()
            self.wfile.write(server.body[: server.sent])

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.status, server.sent = [], 200, None
        address = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("FASTCROP_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(checkpoint, "_AUTHORS_WEIGHTS", f"{address}samp_net.pth?dl=1")
        monkeypatch.setattr(pretrained, "_RELEASES", address)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def sampnet(server, monkeypatch):
    config = SAMPNetConfig(**TINY_SAMPNET)
    monkeypatch.setattr(SAMPNet, "default_config", config)
    monkeypatch.setitem(models._MODELS, "sampnet", (SAMPNet, config))
    state = SAMPNet(config).state_dict()
    server.body = pickled(state)
    return state


@pytest.fixture
def vmamba(server, monkeypatch):
    config = replace(VARIANTS["vmamba_tiny_s1l8"], **TINY_BACKBONE)
    monkeypatch.setitem(VARIANTS, "vmamba_tiny_s1l8", config)
    state = create_model("vmamba", **TINY_BACKBONE).state_dict()
    server.body = pickled({"model": state})
    return state


def test_score_fetches_the_authors_weights_once(server, sampnet, tmp_path, capsys):
    Image.new("RGB", (80, 60), "teal").save(tmp_path / "photo.png")
    for _ in range(2):
        assert main(["score", str(tmp_path / "photo.png"), "--json"]) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert first == second
    torch.testing.assert_close(create_model("sampnet", pretrained=True).state_dict(), sampnet)
    assert server.asked == ["/samp_net.pth?dl=1"]


@pytest.mark.parametrize("fault", [{"sent": 5000}, {"body": b"<html>Sign in</html>"}, {"status": 404}])
def test_failed_download_keeps_nothing_and_says_which_file_goes_where(server, sampnet, tmp_path, fault):
    vars(server).update(fault)
    place = tmp_path / "cache/weights/samp_net.pth"
    with pytest.raises(OSError, match=rf"fetch http://127.*dl=1 and save it as {place}"):
        checkpoint.load_sampnet()
    assert [path for path in place.parent.iterdir() if path.suffix != ".lock"] == []
    place.write_bytes(pickled(sampnet))
    torch.testing.assert_close(checkpoint.load_sampnet().state_dict(), sampnet)


def test_pretrained_vmamba_keeps_its_head_only_for_the_same_classes(server, vmamba):
    torch.testing.assert_close(create_model("vmamba", pretrained=True, **TINY_BACKBONE).state_dict(), vmamba)
    other = create_model("vmamba", pretrained=True, **TINY_BACKBONE, num_classes=3).state_dict()
    assert [name for name in other if not torch.equal(other[name], vmamba[name])] == [
        "classifier.head.weight",
        "classifier.head.bias",
    ]
    assert server.asked == ["/%23v2cls/vssm1_tiny_0230s_ckpt_epoch_264.pth"]


def test_training_starts_from_imagenet(vmamba, tmp_path):
    places = ["--data", str(make_gaic(tmp_path / "data", train=2, val=1)), "--out", str(tmp_path / "run")]
    model = ["--preset", "small", "--prior", "none", "--backbone", "vmamba_tiny_s1l8", "--image-size", "16"]
    start = ["--backbone-weights", "imagenet", "--backbone-learning-rate", "0", "--max-steps", "1"]
    assert main(["train", "aescrop", *places, *model, *start]) == 0
    trained = load_model(tmp_path / "run/last.safetensors").backbone.state_dict()
    torch.testing.assert_close(trained, {name: vmamba[name] for name in trained})


@pytest.mark.parametrize(("name", "options"), [("vmamba", {"width": 6, "depths": (1,)}), ("ranker", {})])
def test_model_with_no_published_weights_is_refused(server, name, options):
    with pytest.raises(ValueError, match=r"only for the published|not for ranker"):
        create_model(name, pretrained=True, **options)
    assert server.asked == []
