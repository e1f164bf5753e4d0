"""A real kube-apiserver with etcd, on loopback. It has no nodes, so it judges objects and runs none."""

import contextlib
import http.client
import json
import secrets
import ssl
import subprocess
import time

from tests.support import ROOT, free_port


class Api:
    def __init__(self, port, certificate, token):
        self._port, self._certificate, self._token = port, certificate, token

    def call(self, method, path, body=None):
        """The status, the answer and the server's warnings. The server parses the YAML itself."""
        context = ssl.create_default_context(cafile=self._certificate)
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/yaml"}
        with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", self._port, context=context)) as connection:
            connection.request(method, path, body.encode() if body else None, headers)
            answer = connection.getresponse()
            return answer.status, answer.read().decode(), answer.headers.get_all("Warning", [])

    def create(self, path, body, dry_run=True):
        query = "?fieldValidation=Strict" + ("&dryRun=All" if dry_run else "")
        status, answer, warnings = self.call("POST", path + query, body)
        assert (status, warnings) == (201, []), answer
        return json.loads(answer)


@contextlib.contextmanager
def api_server(folder):
    programs = subprocess.check_output([ROOT / "scripts/setup-kubernetes"], text=True).strip()
    port, client, peer = (free_port() for _ in range(3))
    key, certificate, token = folder / "key.pem", folder / "certificate.pem", secrets.token_hex()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": f"http://127.0.0.1:{client}",
        "advertise-client-urls": f"http://127.0.0.1:{client}",
        "listen-peer-urls": f"http://127.0.0.1:{peer}",
        "initial-advertise-peer-urls": f"http://127.0.0.1:{peer}",
        "initial-cluster": f"default=http://127.0.0.1:{peer}",
    }
    server = {
        "etcd-servers": f"http://127.0.0.1:{client}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "endpoint-reconciler-type": "none",
        "tls-cert-file": certificate,
        "tls-private-key-file": key,
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": "https://127.0.0.1",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-cluster-ip-range": "10.0.0.0/24",
        # No controller is there to create the accounts.
        "disable-admission-plugins": "ServiceAccount",
    }
    with contextlib.ExitStack() as stack:
        log, processes = stack.enter_context((folder / "log").open("wb")), []
        for program, flags in (("etcd", etcd), ("kube-apiserver", server)):
            command = [f"{programs}/{program}", *(f"--{name}={value}" for name, value in flags.items())]
            processes.append(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)))
            stack.callback(processes[-1].kill)
        api, deadline = Api(port, certificate, token), time.monotonic() + 120
        while True:
            with contextlib.suppress(OSError):
                if api.call("GET", "/readyz")[0] == 200:
                    break
            running = all(process.poll() is None for process in processes)
            assert running and time.monotonic() < deadline, (folder / "log").read_text()[-5000:]
            time.sleep(0.2)
        yield api
