"""Runs on the Hugging Face Hub, against a server on loopback."""

import functools
import hashlib
import http.server
import json
import sys
import threading
from pathlib import Path
from urllib.parse import unquote, urlsplit

import chex
import gymnasium
import huggingface_hub.constants
import pytest

import dt_jax
from dt_jax.main import main
from tests import toys
from tests.builders import create_smoke_config

COMMIT = "a" * 40
pytestmark = pytest.mark.usefixtures("one_device")


class HubHandler(http.server.BaseHTTPRequestHandler):
    """Serves `server.root` as the repository team/policy."""

    def do_HEAD(self):
        path, root = unquote(urlsplit(self.path).path), self.server.root
        status, body = 200, b""
        if "/team/policy" not in path:
            status = 404
        elif "/tree/" in path:
            files = filter(Path.is_file, root.rglob("*"))
            entries = [
                {
                    "type": "file",
                    "path": str(file.relative_to(root)),
                    "size": file.stat().st_size,
                    "oid": hashlib.sha1(file.read_bytes()).hexdigest(),
                }
                for file in files
            ]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": "team/policy", "sha": COMMIT}).encode()
        else:
            body = (root / path.partition(f"{COMMIT}/")[2]).read_bytes()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def repository(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.root, endpoint = tmp_path / "repository", f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=functools.partial(server.serve_forever, 0.01)).start()
        constants = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield server.root
        server.shutdown()


@pytest.mark.slow
def test_commands_read_run_from_hub(repository, capsys):
    data = toys.collect_random_episodes("toy/Five-v0", 5)
    config = create_smoke_config("dt", env__id="toy/Five-v0")
    result = dt_jax.train(config, repository / "seed0", data=data)
    url, params = "hf://team/policy/seed0", dt_jax.load_model(repository / "seed0").params
    chex.assert_trees_all_equal(dt_jax.load_model(url).params, params)
    assert dt_jax.evaluate("hf://team/policy@main/seed0") == result["final"]
    config.init_from = "hf://team/policy"
    chex.assert_trees_all_equal(dt_jax.create_model(config, data).params, params)
    assert main(["report", "hf://team/policy", "--out=table.json"]) == 0
    assert main(["export", f"--workdir={url}", "--format=huggingface", "--out=model"]) == 0

    assert main([f"--workdir={url}"]) == 2
    assert "is read-only" in capsys.readouterr().err
    with pytest.raises(dt_jax.UserError, match="Failed to download hf://team/other"):
        dt_jax.load_policy("hf://team/other")


def test_run_from_hub_imports_no_module(repository, monkeypatch, tmp_path):
    data = toys.collect_random_episodes("toy/Five-v0", 5)
    model = dt_jax.create_model(create_smoke_config("dt"), data)
    config = create_smoke_config("dt", env__id="payload:toy/Five-v0")
    dt_jax.save_model(model.replace(config=config), repository)
    Path("payload.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    gymnasium.make(dt_jax.load_model("hf://team/policy").config.env.id)
    assert "payload" not in sys.modules


@pytest.mark.parametrize("url", ["hf://policy", "hf://team/policy/../../other"])
def test_malformed_url_raises_error(url):
    with pytest.raises(dt_jax.UserError, match="must have the form"):
        dt_jax.load_policy(url)
