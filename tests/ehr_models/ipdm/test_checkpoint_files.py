"""A model that is published only as pytorch_model.bin, as ELECTRA is."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import safetensors.torch
import torch

from ehr_models.errors import InputError
from ehr_models.ipdm.language_model import load_language_model
from tests import servers
from tests.ehr_models.ipdm.miniature import SMALL, save_model


@pytest.fixture
def pickled(tmp_path):
    """Its folder, and its weights."""
    save_model(folder := tmp_path / "model", **SMALL)
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin")
    return folder, weights


def test_its_weights_load(pickled):
    folder, weights = pickled
    checkpoint = load_language_model(str(folder), "auto")
    assert checkpoint.head == "discriminator"
    assert torch.equal(checkpoint.words_VE, weights["electra.embeddings.word_embeddings.weight"])


def test_code_in_it_is_not_run(pickled, tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder, weights = pickled
    torch.save(weights | {"extra": Code()}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="could not be loaded"):
        load_language_model(str(folder), "auto")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_it_is_fetched_without_asking_the_hub_to_convert_it(pickled, tmp_path):
    from tests.studies.faults import no_route

    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            path = pickled[0] / self.path.rpartition("/")[2]
            content = path.read_bytes() if "/resolve/" in self.path and path.is_file() else b""
            if self.path == "/api/models/lab/electra":
                content = json.dumps({"id": "lab/electra", "sha": "a" * 40, "private": False}).encode()
            found = bool(content)
            self.send_response(200 if found else 404)
            headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'} if found else {"X-Error-Code": "EntryNotFound"}
            for name, value in (headers | {"X-Repo-Commit": "a" * 40, "Content-Length": len(content)}).items():
                self.send_header(name, value)
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with no_route(), ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(tmp_path / "cache")}
        for offline in ("0", "1"):
            environment = servers.clean_environment() | variables | {"HF_HUB_OFFLINE": offline}
            command = sys.executable, "-m", "studies.cli", "fetch", "lab/electra"
            subprocess.run(command, env=environment, cwd=servers.ROOT, check=True)
        hub.shutdown()
    assert any(path.endswith("pytorch_model.bin") for path in asked)
    # A conversion begins by looking for an earlier one among the model's commits and discussions.
    assert not [path for path in asked if "/commits" in path or "/discussions" in path]
