"""nginx and SeaweedFS on 127.0.0.1, for the tests of URLs and for their benchmark."""

import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

CACHES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
WEED = CACHES / "loader/seaweedfs/bin/weed"
NGINX = shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin")
KEY, SECRET = "loader-key", "loader/secret+1"


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(command: Sequence[object], log: Path, ready: Callable[[], bool]) -> Iterator[None]:
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, cwd=log.parent
        )
    try:
        for _ in range(1200):
            if process.poll() is not None or ready():
                break
            time.sleep(0.1)
        if not ready():
            raise RuntimeError(f"{command[0]} did not start: {log.read_text()[-2000:]}")
        yield
    finally:
        process.terminate()
        try:
            process.wait(1)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@dataclass(frozen=True)
class Nginx:
    url: str  # without index pages
    indexed_url: str
    tls_url: str  # /downgrade/PATH there redirects to the first
    certificate: Path  # its own authority, for 127.0.0.1 alone


@contextmanager
def nginx(root: Path, scratch: Path) -> Iterator[Nginx]:
    plain, indexed, tls = free_ports(3)
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    name = ["-subj", "/CN=tests", "-addext", "subjectAltName=IP:127.0.0.1"]
    request = ["openssl", "req", "-x509", *key, *name, "-keyout", "key.pem", "-out", "cert.pem"]
    subprocess.run(request, cwd=scratch, check=True, capture_output=True)
    temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (scratch / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; error_log stderr;
        events {{}}
        http {{
            {" ".join(f"{name}_temp_path {name};" for name in temporary)}
            access_log off; sendfile on; default_type application/octet-stream; root "{root}";
            server {{ listen 127.0.0.1:{plain}; }}
            server {{ listen 127.0.0.1:{indexed}; autoindex on; }}
            server {{
                listen 127.0.0.1:{tls} ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem;
                rewrite ^/downgrade(.*) http://127.0.0.1:{plain}$1 redirect;
            }}
        }}""")
    command = [NGINX, "-p", scratch, "-c", scratch / "nginx.conf", "-e", "stderr"]
    with running(command, scratch / "nginx.log", lambda: listens(tls)):
        urls = (f"http://127.0.0.1:{plain}", f"http://127.0.0.1:{indexed}")
        yield Nginx(*urls, f"https://127.0.0.1:{tls}", scratch / "cert.pem")


@dataclass(frozen=True)
class Store:
    """Anyone may read the bucket "public", and only KEY the bucket "models"."""

    port: int

    @property
    def environment(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",  # for other clients
        }

    def put(self, uploads: dict[str, Path | None]) -> bool:
        """Each key starts with its bucket. None makes a bucket."""
        options = ["--silent", "--fail", "--fail-early", "--noproxy", "*", "--max-time", "300"]
        options += ["--user", f"{KEY}:{SECRET}", "--aws-sigv4", "aws:amz:us-east-1:s3"]
        options += ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--request", "PUT"]
        for key, file in uploads.items():
            options += ["--upload-file", str(file)] if file else []
            options += [f"http://127.0.0.1:{self.port}/{quote(key)}"]
        return subprocess.run(["curl", "--globoff", *options], capture_output=True).returncode == 0

    def upload(self, folder: Path, prefix: str) -> None:
        files = (file for file in sorted(folder.rglob("*")) if file.is_file())
        if not self.put({f"{prefix}/{file.relative_to(folder)}": file for file in files}):
            raise RuntimeError(f"SeaweedFS did not take {folder}")


@contextmanager
def seaweedfs(scratch: Path) -> Iterator[Store]:
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identities = [
        {
            "name": "tests",
            "credentials": credentials,
            "actions": ["Admin", "Read", "List", "Write"],
        },
        {"name": "anonymous", "actions": ["Read:public", "List:public"]},
    ]
    (scratch / "s3.json").write_text(json.dumps({"identities": identities}))
    parts = ("s3", "master", "volume", "filer")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    settings: dict[str, object] = dict(zip(names, free_ports(len(names)), strict=True))
    store = Store(int(str(settings["s3.port"])))
    settings |= {
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "dir": ".",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 1000,
        "volume.max": 32,
        "volume.minFreeSpace": "100MiB",
        "filer.localSocket": "filer.sock",
        "s3.localSocket": "s3.sock",
        "s3.config": "s3.json",
        "s3.domainName": "localhost",
        "s3.port.iceberg": 0,
    }
    command = [WEED, "server", "-s3", *(f"-{key}={value}" for key, value in settings.items())]

    def takes_files() -> bool:
        store.put({"models": None})
        store.put({"public": None})
        return store.put({"models/ready": scratch / "s3.json"})

    with running(command, scratch / "weed.log", lambda: listens(store.port) and takes_files()):
        yield store
