"""The real etcd, kube-apiserver and SeaweedFS that `make test-real` installs, on loopback only."""

import contextlib
import json
import os
import secrets
import subprocess
import types
from pathlib import Path

import psutil

from tests.support.waiting import free_port, wait_for

PREFIX = Path(__file__).parents[2] / ".compat" / "real"
LOOPBACK = "127.0.0.1"
# What the pod launcher's role in Airflow's Helm chart allows.
LAUNCHER_VERBS = {
    "pods": ["create", "list", "get", "patch", "watch", "delete"],
    "pods/log": ["get"],
    "pods/exec": ["create", "get"],
    "events": ["list", "watch"],
}


@contextlib.contextmanager
def running(folder, program, *arguments):
    with (folder / f"{program}.log").open("w") as log:
        process = subprocess.Popen([PREFIX / "bin" / program, *arguments], cwd=folder, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_until_serving(process, ask):
    def answers():
        assert process.poll() is None, f"{process.args[0]} has ended: see its log in the test's folder"
        with contextlib.suppress(Exception):
            ask()
            return True

    wait_for(answers, 240, 0.5)
    listening = {c.laddr.ip for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"}
    assert listening == {LOOPBACK}


@contextlib.contextmanager
def kubernetes_api(folder):
    """A cluster with no node. `admin` is a client that may do anything; `kubeconfigs` has a pod launcher's too."""
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa
    from kubernetes import client, config

    key = rsa.generate_private_key(65537, 2048)
    formats = (serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption())
    (folder / "accounts.key").write_bytes(key.private_bytes(*formats))
    tokens = {"admin": secrets.token_hex(), "launcher": secrets.token_hex()}
    (folder / "tokens.csv").write_text("{admin},admin,1,system:masters\n{launcher},launcher,2\n".format(**tokens))
    etcd, peer, port = f"http://{LOOPBACK}:{free_port()}", f"http://{LOOPBACK}:{free_port()}", free_port()
    url, certificate = f"https://{LOOPBACK}:{port}", folder / "apiserver.crt"
    for user, token in tokens.items():
        kubeconfig = {
            "clusters": [{"name": "c", "cluster": {"server": url, "certificate-authority": str(certificate)}}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": user, "namespace": "default"}}],
            "current-context": "c",
        }
        (folder / f"{user}.kubeconfig").write_text(json.dumps(kubeconfig))
    etcd_options = {"listen-client-urls": etcd, "advertise-client-urls": etcd, "listen-peer-urls": peer}
    options = {
        "etcd-servers": etcd,
        "bind-address": LOOPBACK,
        "advertise-address": LOOPBACK,
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "watch-cache": "false",  # conda-forge's etcd is too old to tell the cache how current it is
        "cert-dir": folder,
        "token-auth-file": "tokens.csv",
        "authorization-mode": "RBAC",
        "service-cluster-ip-range": "10.0.0.0/24",
        "service-account-issuer": url,
        "service-account-key-file": "accounts.key",
        "service-account-signing-key-file": "accounts.key",
        "disable-admission-plugins": "ServiceAccount",  # no controller makes the accounts
        "kubelet-preferred-address-types": "InternalIP",
        "feature-gates": "TranslateStreamCloseWebsocketRequests=false",  # our kubelet has WebSockets, and no SPDY
    }
    with running(folder, "etcd", *flags(etcd_options)), running(folder, "kube-apiserver", *flags(options)) as server:
        kubeconfigs = {user: str(folder / f"{user}.kubeconfig") for user in tokens}

        def connect():
            return config.new_client_from_config(kubeconfigs["admin"])

        wait_until_serving(server, lambda: client.CoreV1Api(connect()).read_namespace("default"))
        admin, name = connect(), {"metadata": {"name": "launcher"}}
        rules = [{"apiGroups": [""], "resources": [kind], "verbs": verbs} for kind, verbs in LAUNCHER_VERBS.items()]
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "launcher"}
        rbac = client.RbacAuthorizationV1Api(admin)
        rbac.create_namespaced_role("default", {**name, "rules": rules})
        rbac.create_namespaced_role_binding(
            "default", {**name, "roleRef": role, "subjects": [{"kind": "User", "name": "launcher"}]}
        )
        yield types.SimpleNamespace(
            url=url,
            token=tokens["admin"],
            certificate=certificate,
            kubeconfigs=kubeconfigs,
            admin=admin,
            core=client.CoreV1Api(admin),
        )


@contextlib.contextmanager
def object_store(folder):
    """SeaweedFS's S3 gateway with one bucket, shaped as the `s3` fixture is. It checks signatures."""
    import boto3

    login = {"aws_access_key_id": "test", "aws_secret_access_key": secrets.token_hex()}
    keys = [{"accessKey": login["aws_access_key_id"], "secretKey": login["aws_secret_access_key"]}]
    identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "List", "Tagging", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("master", "volume", "filer", "s3")
    options = {f"{part}.{kind}": free_port() for part in parts for kind in ("port", "port.grpc")}
    options |= {
        "dir": folder,
        "ip": LOOPBACK,
        "ip.bind": LOOPBACK,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 32,
        "volume.max": 32,
        "s3": "true",
        "s3.config": "s3.json",
        "s3.port.iceberg": 0,
    }
    url, bucket = f"http://{LOOPBACK}:{options['s3.port']}", f"bucket-{os.urandom(4).hex()}"
    client = boto3.client("s3", endpoint_url=url, region_name="us-east-1", **login)
    with running(folder, "weed", "server", *flags(options)) as server:
        wait_until_serving(server, lambda: client.create_bucket(Bucket=bucket))
        wait_until_serving(server, lambda: client.put_object(Bucket=bucket, Key="ready", Body=b"x" * 4096))
        yield types.SimpleNamespace(
            url=url,
            bucket=bucket,
            login=login,
            environment={name.upper(): value for name, value in login.items()} | {"AWS_DEFAULT_REGION": "us-east-1"},
            keys=lambda: [item["Key"] for item in client.list_objects_v2(Bucket=bucket).get("Contents", [])],
            read=lambda key: client.get_object(Bucket=bucket, Key=key)["Body"].read(),
        )


def flags(options):
    return [f"--{name}={value}" for name, value in options.items()]
