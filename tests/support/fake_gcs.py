"""A small GCS, web server and Hugging Face Hub on loopback, with a request log and injected faults.

It runs in a process of its own, since pyarrow hangs against a server thread. A bucket is a folder
of the root, and so is a data set or model of the Hub: `hub/<owner>/<name>/<commit>/`,
whose last commit in sorted order is the head.
"""

import base64
import datetime
import json
import os
import random
import re
import subprocess
import sys
import threading
import time
import urllib.request
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import google_crc32c

PAGE = 100
OFFLINE = {
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "EPATH_USE_TF": "0",
    "JAX_PLATFORMS": "cpu",
    "ARRAY_RECORD_GCS_TRANSPORT": "http",
    "DECOUPLE_GCLOUD": "TRUE",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",
}


class FakeGcs:
    def __init__(self, root):
        self.root = Path(root)
        self._process = subprocess.Popen(
            [sys.executable, __file__, str(root)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.url = f"http://127.0.0.1:{int(self._process.stdout.readline())}"

    def environment(self, client=""):
        """Points every client at this server. Its requests are logged under the name `client`."""
        url = f"{self.url}/as/{client}" if client else self.url
        options = json.dumps({"token": "anon", "project": "test", "endpoint_url": url})
        endpoints = dict.fromkeys(
            ("STORAGE_EMULATOR_HOST", "CLOUD_STORAGE_EMULATOR_ENDPOINT", "HF_ENDPOINT"), url
        )
        return OFFLINE | endpoints | {"FSSPEC_GCS": options, "FSSPEC_GS": options}

    def _call(self, path, value=None):
        with urllib.request.urlopen(
            f"{self.url}/control/{path}", json.dumps(value).encode()
        ) as response:
            return json.load(response)

    def set_faults(self, *faults):
        """Sets the faults.

        Each has `match` (a regex on "client path page N with credentials") and `rate` or `times`;
        and `status`, `cut` or `delay`. For an upload, the object's name follows the path. A delay
        is in seconds, or a pair to draw it between. A status may have a `message` and `headers`.
        """
        self._call("faults", faults)

    def take_log(self):
        """The requests since the last call: client, kind, name, bytes, status."""
        return self._call("log")

    def close(self):
        self._process.kill()
        self._process.communicate()


def generation(file):
    return str(file.stat().st_mtime_ns // 1000)


CHECKSUMS = {}


def crc32c(file, status):
    """As GCS writes it. Links to one file share the work."""
    version = status.st_ino, status.st_mtime_ns, status.st_ctime_ns
    if version not in CHECKSUMS:
        digest = google_crc32c.Checksum(file.read_bytes()).digest()
        CHECKSUMS[version] = base64.b64encode(digest).decode()
    return CHECKSUMS[version]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def reply(self, status, body, headers=(), kind="other", name="", cut=False):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.server.log.append(
            {
                "client": self.client,
                "kind": kind,
                "name": name,
                "bytes": len(body),
                "status": status,
            }
        )
        self.send_response(status)
        for header in (
            ("Content-Length", len(body)),
            ("Content-Type", "application/json"),
            *headers,
        ):
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection = self.close_connection or cut

    def refuse(self, status, message=None, headers=None):
        message = message or {401: "Invalid Credentials", 403: "Access denied"}.get(status, "No")
        self.reply(status, {"error": {"code": status, "message": message}}, (headers or {}).items())

    def do_POST(self):
        server, self.client = self.server, "control"
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if "/paths-info/" in self.path:
            self.form = body.decode()
            return self.do_GET()
        if "/upload/" in self.path:
            self.uploaded = body
            return self.do_GET()
        if self.path.endswith("faults"):
            server.faults = json.loads(body)
        log, server.log = server.log, []
        self.reply(200, [entry for entry in log if entry["client"] != "control"])
        return None

    def do_GET(self):
        url = urlsplit(self.path)
        self.client, path = re.fullmatch(r"(?:/as/([^/]+))?(.*)", url.path).groups("")
        self.query, path, self.cut = dict(parse_qsl(url.query)), unquote(path), False
        target = f"{self.client} {path}" + (
            f" page {self.query['pageToken']}" if "pageToken" in self.query else ""
        )
        if path.startswith("/upload/"):
            target += f" {self.uploaded_name()}"
        if self.headers.get("Authorization"):
            target += " with credentials"
        for fault in self.server.faults:
            hit = re.search(fault.get("match", ""), target) and random.random() < fault.get(
                "rate", 1
            )
            if hit and fault.get("times", 1):
                if "times" in fault:
                    fault["times"] -= 1
                delay = fault.get("delay", 0)
                time.sleep(random.uniform(*delay) if isinstance(delay, list) else delay)
                self.cut = self.cut or fault.get("cut", False)
                if "status" in fault:
                    return self.refuse(fault["status"], fault.get("message"), fault.get("headers"))
        if path.startswith("/upload/"):
            return self.upload(path)
        if match := re.fullmatch(r"/(web|no-ranges)/(.*)", path):
            if match.group(1) == "no-ranges":
                del self.headers["Range"]
            file = self.server.root / match.group(2)
            return self.media(file, file.name) if file.is_file() else self.refuse(404)
        if match := re.fullmatch(r"(?:/download)?/storage/v1/b/([^/]+)(/o/?)?(.*)", path):
            return self.gcs(self.server.root / match.group(1), match.group(2), match.group(3))
        if match := re.fullmatch(
            r"(?:/api)?(?:/datasets)?/([^/]+/[^/]+)(?:/([a-z-]+)/([^/]+))?/?(.*)", path
        ):
            return self.hub(*match.groups())
        return self.refuse(404)

    do_HEAD = do_GET

    def do_DELETE(self):
        """Cancels a resumable upload."""
        self.client = ""
        self.reply(204, b"")

    def uploaded_name(self):
        """A multipart upload has it in its first part, and a resumable one in its URL."""
        if "name" in self.query:
            return self.query["name"]
        return json.loads(self.uploaded.split(b"\n")[3])["name"]

    def upload(self, path):
        """Takes a whole object, or a part of a resumable upload. An object appears only whole."""
        name = self.uploaded_name()
        bucket = self.server.root / re.search(r"/b/([^/]+)/o", path).group(1)
        if not bucket.is_dir():
            return self.refuse(404)
        if self.query.get("uploadType") == "resumable":
            query = urlencode({"name": name, "upload_id": uuid.uuid4().hex})
            session = f"http://{self.headers['Host']}/upload/session/b/{bucket.name}/o?{query}"
            return self.reply(200, {}, [("Location", session)], kind="upload", name=name)

        draft = self.server.root / f".upload-{self.query.get('upload_id', uuid.uuid4().hex)}"
        if "upload_id" in self.query:
            with draft.open("ab") as file:
                file.write(self.uploaded)
                received = file.tell()
            if received < int(self.headers["Content-Range"].rpartition("/")[2]):
                stored = [("Range", f"bytes=0-{received - 1}")]
                return self.reply(308, b"", stored, kind="upload", name=name)
        else:
            second_part = self.uploaded.split(b"\n\n", 2)[2]
            draft.write_bytes(second_part.rpartition(b"\n--")[0])
        (bucket / name).parent.mkdir(parents=True, exist_ok=True)
        draft.replace(bucket / name)
        return self.reply(200, self.describe(bucket, name), kind="upload", name=name)

    def gcs(self, bucket, objects, name):
        if not bucket.is_dir() or (name and not (bucket / name).is_file()):
            return self.refuse(404)
        if not objects:
            return self.reply(200, {"kind": "storage#bucket", "name": bucket.name})
        if name and self.query.get("generation", generation(bucket / name)) != generation(
            bucket / name
        ):
            return self.refuse(404)
        if name and self.query.get("alt") == "media":
            return self.media(bucket / name, name)
        if name:
            return self.reply(200, self.describe(bucket, name), kind="stat", name=name)
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        entries = set()
        for folder, _, files in os.walk(bucket / prefix.rpartition("/")[0], followlinks=True):
            for name in (os.path.relpath(os.path.join(folder, file), bucket) for file in files):
                if name.startswith(prefix):
                    end = name.find(delimiter, len(prefix)) + 1 if delimiter else 0
                    entries.add(name[:end] if end else name)
        start = int(self.query.get("pageToken", 0))
        page = sorted(entries)[start : start + PAGE]
        listing = {
            "kind": "storage#objects",
            "items": [self.describe(bucket, name) for name in page if not name.endswith("/")],
            "prefixes": [name for name in page if name.endswith("/")],
        } | ({"nextPageToken": str(start + PAGE)} if start + PAGE < len(entries) else {})
        return self.reply(200, listing, kind="list", name=prefix)

    def describe(self, bucket, name):
        status = (bucket / name).stat()
        size = str(status.st_size)
        written = datetime.datetime.fromtimestamp(status.st_mtime, datetime.UTC)
        moment = written.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        described = {"kind": "storage#object", "bucket": bucket.name, "name": name, "size": size}
        described["generation"] = generation(bucket / name)
        described["crc32c"] = crc32c(bucket / name, status)
        encoding = {"contentEncoding": "gzip"} if "transcoded" in name else {}
        return (
            described | {"metageneration": "1", "updated": moment, "timeCreated": moment} | encoding
        )

    def media(self, file, name, headers=()):
        size = file.stat().st_size
        asked = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        first, last = asked.groups() if asked else ("0", "")
        start = int(first) if first else max(0, size - int(last))
        stop = min(size, int(last) + 1) if first and last else size
        if asked and start >= size:
            return self.refuse(416)
        with file.open("rb") as opened:
            opened.seek(start)
            body = opened.read(stop - start)
        headers = [
            *headers,
            ("x-goog-generation", generation(file)),
            ("x-goog-stored-content-length", size),
        ]
        if asked:
            headers.append(("Content-Range", f"bytes {start}-{stop - 1}/{size}"))
        else:
            headers.append(
                (
                    "x-goog-hash",
                    f"crc32c={base64.b64encode(google_crc32c.Checksum(body).digest()).decode()}",
                )
            )
        return self.reply(206 if asked else 200, body, headers, "media", name, self.cut)

    def hub(self, repo, verb, revision, name):
        commits = sorted(path.name for path in (self.server.root / "hub" / repo).glob("*"))
        commit = commits[-1] if commits and revision in (None, "main") else revision
        folder = self.server.root / "hub" / repo / str(commit)
        if commit not in commits:
            return self.reply(404, {"error": "Not found"}, [("X-Error-Code", "RepoNotFound")])
        if (folder / ".gated").exists() and self.headers.get(
            "Authorization"
        ) != f"Bearer {(folder / '.gated').read_text()}":
            return self.refuse(403, headers={"X-Error-Code": "GatedRepo"})
        if not (folder / name).exists():
            return self.reply(
                404,
                {"error": "Not found"},
                [("X-Error-Code", "EntryNotFound"), ("X-Repo-Commit", commit)],
            )
        if verb == "resolve":
            return self.media(
                folder / name,
                name,
                [("X-Repo-Commit", commit), ("ETag", f'"{hash((commit, name)):x}"')],
            )
        if verb == "tree":
            paths = (folder / name).glob(
                "**/*" if self.query.get("recursive", "").lower() in ("true", "1") else "*"
            )
        elif verb == "paths-info":
            paths = [
                folder / value
                for key, value in parse_qsl(self.form)
                if key == "paths" and (folder / value).exists()
            ]
        else:
            files = [
                {"rfilename": str(path.relative_to(folder))}
                for path in folder.rglob("*")
                if path.is_file()
            ]
            return self.reply(200, {"id": repo, "sha": commit, "siblings": files})
        entries = [
            {
                "type": "file" if path.is_file() else "directory",
                "path": str(path.relative_to(folder)),
                "size": path.stat().st_size,
                "oid": "0" * 40,
            }
            for path in sorted(paths)
        ]
        return self.reply(200, entries, kind="list")


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # Tests kill clients.
            super().handle_error(request, client_address)


if __name__ == "__main__":
    server = Server(("127.0.0.1", 0), Handler)
    server.root, server.faults, server.log = Path(sys.argv[1]), [], []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_address[1], flush=True)
    sys.stdin.read()  # until the parent is gone
