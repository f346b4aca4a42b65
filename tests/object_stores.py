"""Object stores on loopback: SeaweedFS for s3://, an emulator for gs://, and a proxy that can make either fail."""

import contextlib
import http.client
import http.server
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.parse
from pathlib import Path
from typing import NamedTuple

HOST, BUCKET = "127.0.0.1", "runs"
# With these no library asks a metadata server, or reads the user's own credentials.
SEALED = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "RCLONE_CONFIG": os.devnull,
    "no_proxy": HOST,
}
_START_SECONDS = 90


def program(name):
    """`.ci/run` puts it in the environment's folder `storage`."""
    return shutil.which(name, path=os.pathsep.join([f"{sys.prefix}/storage/bin", os.environ.get("PATH", "")]))


def seal(environment):
    """Leave in it nothing that leads to a real cloud. Buckets are then at the returned socket, which refuses all."""
    for name in list(environment):
        if name.startswith(("AWS_", "GOOGLE_", "GCE_", "FSSPEC_", "RCLONE_", "STORAGE_EMULATOR")):
            del environment[name]
    (nowhere := socket.socket()).bind((HOST, 0))
    endpoint = f"http://{HOST}:{nowhere.getsockname()[1]}"
    environment.update(SEALED, AWS_ENDPOINT_URL=endpoint, STORAGE_EMULATOR_HOST=endpoint)
    return nowhere


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


class SeaweedFS:
    """Its keys are by name: "admin" may do anything, and "reader" only read and list."""

    scheme = "s3"

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="weed-")
        folder, ports = self._folder.name, _free_ports(8)
        self.keys = {name: (secrets.token_hex(10).upper(), secrets.token_hex(20)) for name in ("admin", "reader")}
        rights = {"admin": ["Admin", "Read", "List", "Write"], "reader": ["Read", "List"]}
        identities = [
            {"name": name, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": rights[name]}
            for name, (key, secret) in self.keys.items()
        ]
        Path(folder, "s3.json").write_text(json.dumps({"identities": identities}))
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        self.port = ports[0]
        self._command = [
            *(program("weed"), "server", f"-dir={folder}", f"-ip={HOST}", f"-ip.bind={HOST}", f"-s3.ip.bind={HOST}"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=512", "-volume.max=64"),
            *("-volume.minFreeSpace=0", "-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"),
            *(f"-s3.localSocket={folder}/s3.sock", f"-filer.localSocket={folder}/filer.sock"),
            *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
        ]
        self.start()

    def start(self):
        with Path(self._folder.name, "log").open("ab") as log:
            self._process = subprocess.Popen(self._command, cwd=self._folder.name, stdout=log, stderr=log)
        self.client, deadline = self._connect(), time.monotonic() + _START_SECONDS
        while True:
            try:
                if not self.client.list_buckets().get("Buckets"):
                    self.client.create_bucket(Bucket=BUCKET)
                self.put("ready", b"yes" * 1000)
                return
            except Exception:
                if time.monotonic() > deadline or self._process.poll() is not None:
                    self.kill()
                    raise RuntimeError(Path(self._folder.name, "log").read_text()[-3000:]) from None
                time.sleep(0.2)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        self.kill()
        self._folder.cleanup()

    def environment(self, port, user="admin"):
        key, secret = self.keys[user]
        own = {"AWS_ENDPOINT_URL": f"http://{HOST}:{port}", "AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}
        return own | {"AWS_DEFAULT_REGION": "us-east-1"}

    def put(self, key, data):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def list(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return [own["Key"] for page in pages for own in page.get("Contents", ())]

    def uploads(self, prefix):
        """The keys of multipart uploads that have not ended."""
        found = self.client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", ())
        return [own["Key"] for own in found if own["Key"].startswith(prefix)]

    def _connect(self):
        import botocore.config
        import botocore.session

        key, secret = self.keys["admin"]
        return botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://{HOST}:{self.port}",
            aws_access_key_id=key,
            aws_secret_access_key=secret,
            config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
        )


class GoogleEmulator:
    scheme = "gs"

    def __init__(self):
        from gcp_storage_emulator.server import create_server

        (self.port,) = _free_ports(1)
        self._server = create_server(HOST, self.port, in_memory=True, default_bucket=BUCKET)
        self._server.start()
        self.close = self._server.stop

    def environment(self, port):
        return {"STORAGE_EMULATOR_HOST": f"http://{HOST}:{port}"}

    def put(self, key, data):
        path = f"/upload/storage/v1/b/{BUCKET}/o?uploadType=multipart"
        parts = [b"application/json\n\n" + json.dumps({"name": key}).encode(), b"application/octet-stream\n\n" + data]
        body = b"".join(b"--==0==\nContent-Type: %s\n" % part for part in parts) + b"--==0==--"
        assert _ask(self.port, "POST", path, body, {"Content-Type": 'multipart/related; boundary="==0=="'})[0] == 200

    def get(self, key):
        return _ask(self.port, "GET", f"/download/storage/v1/b/{BUCKET}/o/{urllib.parse.quote(key, '')}?alt=media")[2]

    def list(self, prefix):
        page = json.loads(_ask(self.port, "GET", f"/storage/v1/b/{BUCKET}/o?prefix={prefix}")[2])
        return [own["name"] for own in page["items"]]

    def uploads(self, prefix):
        return []


def _ask(port, method, path, body=None, headers=None):
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=60)) as link:
        link.request(method, path, body, headers or {})
        reply = link.getresponse()
        return reply.status, reply.getheaders(), reply.read()


class Request(NamedTuple):
    method: str
    path: str
    headers: dict


class Proxy(http.server.ThreadingHTTPServer):
    """It notes each request in `log`, and asks `fault` what to do with it, which may change the headers:

    None passes it on. A number is a status to reply with. "drop" closes the connection at once, "lose" once the server
    has done the work, and "cut" halfway through the reply.
    """

    request_queue_size = 128

    def __init__(self, port):
        super().__init__((HOST, 0), _Relay)
        self.target, self.port, self.log, self.fault = port, self.server_address[1], [], lambda request: None
        self.writing = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, request, client_address):
        """A client has been killed, or the server has. The connection closes."""

    def close(self):
        self.shutdown()
        self.server_close()


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def relay(self):
        length = int(self.headers.get("Content-Length", 0))
        body, headers = self.rfile.read(length), {name: own for name, own in self.headers.items() if name != "Expect"}
        self.server.log.append(request := Request(self.command, urllib.parse.unquote(self.path), headers))
        fault = "drop" if len(body) < length else self.server.fault(request)
        self.close_connection |= isinstance(fault, str)
        if fault == "drop":
            return
        status, fields, data = (fault, [], b"") if isinstance(fault, int) else self._forward(body, headers)
        if fault == "lose":
            return
        self.send_response_only(status)
        if self.command != "HEAD":
            fields = [*(own for own in fields if own[0].lower() != "content-length"), ("Content-Length", len(data))]
        for name, value in fields:
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def _forward(self, body, headers):
        query, port = urllib.parse.parse_qs(urllib.parse.urlsplit(self.path).query), self.server.target
        if "ifGenerationMatch" not in query:
            return _ask(port, self.command, self.path, body, headers)
        with self.server.writing:  # The emulator ignores this condition of Google's, so it is imitated here.
            name = query.get("name", [None])[0] or json.loads(body[body.index(b"{") : body.index(b"}") + 1])["name"]
            status, _, found = _ask(port, "GET", f"/storage/v1/b/{BUCKET}/o/{urllib.parse.quote(name, '')}")
            if query["ifGenerationMatch"] != [json.loads(found)["generation"] if status == 200 else "0"]:
                return 412, [], b""
            return _ask(port, self.command, self.path, body, headers)

    def log_message(self, *_):
        pass


class Place:
    """A new folder in a store's bucket, behind a proxy of its own. Its methods go round instep and the proxy."""

    def __init__(self, store):
        self.store, self.proxy, self.prefix = store, Proxy(store.port), f"{secrets.token_hex(4)}/"
        self.url = f"{store.scheme}://{BUCKET}/{self.prefix[:-1]}"
        self.environment = store.environment(self.proxy.port)

    def put(self, name, data):
        self.store.put(self.prefix + name, data)

    def get(self, name):
        return self.store.get(self.prefix + name)

    def names(self, folder=""):
        """Of the objects, at any depth."""
        return sorted(key.removeprefix(self.prefix + folder) for key in self.store.list(self.prefix + folder))

    def copy_in(self, folder, name):
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            self.put(f"{name}/{path.relative_to(folder)}", path.read_bytes())

    def copy_out(self, name, folder):
        for own in self.names(f"{name}/"):
            Path(folder, own).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, own).write_bytes(self.get(f"{name}/{own}"))

    def orphans(self, folder):
        """Whatever lies in a folder of checkpoints, finished or not, and is in none of their manifests."""
        names = set(self.names(f"{folder}/"))
        for manifest in [name for name in names if name.endswith("/checkpoint.json")]:
            files = json.loads(self.get(f"{folder}/{manifest}"))["content"]["files"]
            names -= {manifest, *(manifest.replace("checkpoint.json", name) for name in files)}
        return sorted(names) + self.store.uploads(f"{self.prefix}{folder}/")
