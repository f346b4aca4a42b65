"""Downloads of pretrained weights that go wrong, from a hub of the test's own."""

import hashlib
import http.server
import json
import os
import sys
import threading

import numpy as np
import safetensors.numpy
from helpers import run, script

FILES = {"config.json": b"{}", "model.safetensors": safetensors.numpy.save({"w": np.arange(2.0**16)})}
FETCHING = """
    import hashlib, json, time, instep
    from instep.tools.zoo.pretrained import _find
    time.sleep = lambda seconds: None  # between the client's attempts

    def fetch(name):
        try:
            return hashlib.sha256(_find(name)[0].read_bytes()).hexdigest()
        except instep.InputError as error:
            return str(error)

    found = [fetch("own/cut"), fetch("own/cut")]
    weights = _find("own/cut")[0]
    weights.write_bytes(weights.read_bytes()[:1000])
    print(json.dumps([*found, fetch("own/cut")]))
"""


class Hub(http.server.BaseHTTPRequestHandler):
    """Until it is asked about the weights a second time, it hangs up halfway through them."""

    def do_HEAD(self):
        self.server.asked += self.path.endswith(".safetensors")
        self._begin()

    def do_GET(self):
        content = self._begin()
        self.wfile.write(content[: len(content) // 2] if len(content) > 2 and self.server.asked < 2 else content)

    def _begin(self):
        content = FILES.get(self.path.rpartition("/")[2], b"")
        self.send_response(200 if content else 404)
        headers = {
            "ETag": hashlib.sha256(content).hexdigest(),
            "X-Repo-Commit": "1" * 40,
            "Content-Length": len(content),
        }
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        return content

    def log_message(self, *_):
        """The test's output needs no log."""


def test_a_download_that_is_cut_is_an_error_and_neither_it_nor_a_damaged_cache_spoils_the_next(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.asked = 0
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        kept = {
            name: own for name, own in os.environ.items() if not name.startswith("HF_") and "proxy" not in name.lower()
        }
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "DO_NOT_TRACK": "1"}
        try:
            cut, *later = json.loads(run([sys.executable, script(FETCHING)], env=kept | own, timeout=120).stdout)
        finally:
            hub.shutdown()
    assert "could not be fetched from Hugging Face" in cut
    assert later == [hashlib.sha256(FILES["model.safetensors"]).hexdigest()] * 2
