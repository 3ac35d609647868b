"""A stand-in for a node: it takes pods from the real API server, runs them, and serves their logs and `exec`.

The real kubelet needs a container runtime, and changes the machine's cgroups and sysctls. Here bubblewrap makes each
container PID 1 of a namespace, as user 1000, on a read-only root that has no gpucal. Nothing limits its resources.
"""

import asyncio
import contextlib
import copy
import json
import os
import shutil
import signal
import ssl
import threading
import time
from datetime import datetime, timezone
from pathlib import Path

import aiohttp
from aiohttp import web

from tests.real.servers import LOOPBACK, PREFIX
from tests.support.containers import log_entries, process_of
from tests.support.waiting import free_port

NODE, PODS = "stand-in", "/api/v1/namespaces/default/pods"
PYTHON, TOOLS = PREFIX / "bin" / "python3.10", ("sh", "bash", "cat", "echo", "mkdir", "sleep")
# By image: the programs on its PATH. It has /bin/sh if it has `sh`. Any other image, such as the sidecar's, has TOOLS.
IMAGES = {"python": (*TOOLS, "python", "python3"), "distroless": ("python", "echo")}
ENTRY_POINT = ["echo", "the entry point ran with"]


def timestamp(seconds=None):
    return datetime.fromtimestamp(seconds or time.time(), timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")


def in_background(coroutine):
    """Its error is printed at once: the test would otherwise show only that a pod never ran."""
    task = asyncio.create_task(coroutine)
    task.add_done_callback(lambda task: task.cancelled() or task.result())
    return task


class Container:
    def __init__(self, spec, sandbox):
        self.spec, self._sandbox = spec, sandbox
        self.log, self.state, self.reason, self._pid = [], {"waiting": {}}, None, None

    def bubblewrap(self, *words):
        variables = {"PATH": "/image", **self._sandbox["variables"], **process_of(self.spec)[1]}
        return [PREFIX / "bin" / "bwrap", *self._sandbox["options"], "--remount-ro", "/", *words], variables

    async def run(self, changed):
        words = process_of({"command": ENTRY_POINT} | self.spec)[0]
        if words[0] == "/bin/sh" and "sh" not in self._sandbox["programs"]:  # as containerd reports it
            message = 'unable to start container process: exec: "/bin/sh": stat /bin/sh: no such file or directory'
            return self._end(128, "StartError", message=message)
        told, tell = os.pipe()
        command, variables = self.bubblewrap("--info-fd", str(tell), "--", *words)
        pipes = {
            "stdin": asyncio.subprocess.DEVNULL,
            "stdout": asyncio.subprocess.PIPE,
            "stderr": asyncio.subprocess.PIPE,
        }
        process = await asyncio.create_subprocess_exec(*command, env=variables, pass_fds=[tell], **pipes)
        os.close(tell)
        with open(told) as info:  # noqa: PTH123
            self._pid = json.loads(await asyncio.to_thread(info.read))["child-pid"]
        self.state = {"running": {"startedAt": timestamp()}}
        await changed()
        await asyncio.gather(self._keep(process.stdout), self._keep(process.stderr))
        code = await process.wait()
        return self._end(code, self.reason or ("Error" if code else "Completed"))

    def signal(self, number):
        if "running" in self.state:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def status(self):
        name, image = self.spec["name"], self.spec["image"]
        return {"name": name, "image": image, "imageID": "", "ready": False, "restartCount": 0, "state": self.state}

    def _end(self, code, reason, **more):
        self.state = {"terminated": {"exitCode": code, "reason": reason, "finishedAt": timestamp(), **more}}

    async def _keep(self, stream):
        pending = bytearray()
        while data := await stream.read(65536):
            pending += data
            self.log += [(time.time(), entry) for entry in log_entries(pending)]
        self.log += [(time.time(), bytes(pending))] if pending else []


class Kubelet:
    """`variables` and the read-only `folders` give each container the scripted GPUs. It may write to /shared."""

    def __init__(self, cluster, folder, variables, folders):
        self._cluster, self._folder, self._variables, self._folders = cluster, folder, variables, folders
        self.shared = folder / "shared"
        self.shared.mkdir()
        self.specs, self._containers, self._reasons, self._tasks = {}, {}, {}, {}

    def pods_of(self, task_id):
        return [name for name, pod in list(self.specs.items()) if pod["metadata"]["labels"]["task_id"] == task_id]

    def log_of(self, pod):
        log = self._containers[pod]["base"].log if pod in self._containers else []
        return b"".join(entry for _, entry in log).decode()

    def oom_kill(self, pod):
        """As the kernel ends a whole container on cgroup v2."""
        self._containers[pod]["base"].reason = "OOMKilled"
        self._containers[pod]["base"].signal(signal.SIGKILL)

    def evict(self, pod):
        """As under a node's memory pressure: with no grace period, and the log goes with the container."""
        self._reasons[pod] = {"reason": "Evicted", "message": "The node was low on resource: memory."}
        self._signal(pod, signal.SIGKILL)

    @contextlib.contextmanager
    def running(self):
        stopping = threading.Event()
        thread = threading.Thread(target=lambda: asyncio.run(self._serve(stopping)))
        thread.start()
        try:
            yield self
        finally:
            for pod in list(self._containers):
                self._signal(pod, signal.SIGKILL)
            stopping.set()
            thread.join()

    async def _serve(self, stopping):
        cluster, port, app = self._cluster, free_port(), web.Application()
        app.router.add_get("/containerLogs/default/{pod}/{container}", self._logs)
        app.router.add_get("/exec/default/{pod}/{container}", self._exec)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(cluster.certificate, cluster.certificate.with_suffix(".key"))
        runner = web.AppRunner(app, shutdown_timeout=1)
        await runner.setup()
        await web.TCPSite(runner, LOOPBACK, port, ssl_context=tls).start()
        async with aiohttp.ClientSession(
            cluster.url,
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=cluster.certificate)),
            headers={"Authorization": f"Bearer {cluster.token}"},
            timeout=aiohttp.ClientTimeout(total=None),
            read_bufsize=2**21,
            raise_for_status=True,
        ) as self._api:
            addresses = [{"type": "InternalIP", "address": LOOPBACK}]
            status = {"addresses": addresses, "daemonEndpoints": {"kubeletEndpoint": {"Port": port}}}
            await self._call("POST", "/api/v1/nodes", {"metadata": {"name": NODE}, "status": status})
            watching = in_background(self._watch())
            await asyncio.to_thread(stopping.wait)
            watching.cancel()
        await runner.cleanup()

    async def _call(self, method, path, body):
        headers = {"Content-Type": "application/strategic-merge-patch+json"} if method == "PATCH" else {}
        async with self._api.request(method, path, json=body, headers=headers) as response:
            await response.read()

    async def _watch(self):
        async with self._api.get(f"{PODS}?watch=1&resourceVersion=0") as response:
            async for line in response.content:
                pod = json.loads(line)["object"]
                name = pod["metadata"]["name"]
                if name not in self.specs:
                    self.specs[name] = copy.deepcopy(pod)
                    self._tasks[name] = in_background(self._run(pod))
                if "deletionTimestamp" in pod["metadata"] and (name, "delete") not in self._tasks:
                    grace_s = pod["metadata"]["deletionGracePeriodSeconds"]
                    self._tasks[name, "delete"] = in_background(self._delete(name, grace_s))

    async def _run(self, pod):
        name = pod["metadata"]["name"]
        await self._call("POST", f"{PODS}/{name}/binding", {"metadata": {"name": name}, "target": {"name": NODE}})
        for variable in (one for spec in pod["spec"]["containers"] for one in spec.get("env", ())):
            if variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath") == "spec.nodeName":
                variable["value"] = NODE
        containers = [Container(spec, self._sandbox(name, spec)) for spec in pod["spec"]["containers"]]
        self._containers[name] = {container.spec["name"]: container for container in containers}

        async def report():
            codes = [container.state.get("terminated", {}).get("exitCode") for container in containers]
            phase = "Running" if None in codes else "Failed" if any(codes) else "Succeeded"
            statuses = [container.status() for container in containers]
            status = {"phase": phase, "containerStatuses": statuses, **self._reasons.get(name, {})}
            await self._call("PATCH", f"{PODS}/{name}/status", {"status": status})

        async def run(container):
            await container.run(report)
            await report()

        await asyncio.gather(*map(run, containers))

    async def _delete(self, name, grace_s):
        self._signal(name, signal.SIGTERM)
        await asyncio.wait([self._tasks[name]], timeout=grace_s)
        self._signal(name, signal.SIGKILL)
        await asyncio.wait([self._tasks[name]])
        await asyncio.sleep(1)  # the kubelet removes the containers and the volumes first
        with contextlib.suppress(aiohttp.ClientResponseError):  # the API server removes an ended pod by itself
            await self._call("DELETE", f"{PODS}/{name}", {"gracePeriodSeconds": 0})

    def _signal(self, pod, number):
        for container in self._containers[pod].values():
            container.signal(number)

    def _sandbox(self, pod, spec):
        programs = IMAGES.get(spec["image"], TOOLS)
        options = ["--unshare-user", "--uid", "1000", "--unshare-pid", "--as-pid-1", "--unshare-net", "--new-session"]
        options += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--bind", self.shared, "/shared"]
        for path in ("/usr", "/lib", "/lib64", PREFIX, *self._folders):
            options += ["--ro-bind-try", path, path]
        for program in programs:
            target = PYTHON if program.startswith("python") else Path(shutil.which(program)).resolve()
            options += ["--symlink", target, f"/image/{program}"]
        options += ["--symlink", "/image/sh", "/bin/sh"] if "sh" in programs else []
        for mount in spec.get("volumeMounts", ()):  # each is taken for an emptyDir
            (volume := self._folder / pod / mount["name"]).mkdir(parents=True, exist_ok=True)
            options += ["--bind", volume, mount["mountPath"]]
        return {"options": options, "programs": programs, "variables": self._variables}

    def _container(self, request):
        return self._containers[request.match_info["pod"]][request.match_info["container"]]

    async def _logs(self, request):
        container, query = self._container(request), request.query
        if request.match_info["pod"] in self._reasons or "waiting" in container.state:
            raise web.HTTPBadRequest(text="the container is not available")
        since_s = time.time() - int(query["sinceSeconds"]) if "sinceSeconds" in query else 0
        response, sent, is_new_line = web.StreamResponse(), 0, True
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            while True:
                is_last = "terminated" in container.state or query.get("follow") != "true"
                entries, sent = container.log[sent:], len(container.log)
                for at_s, entry in entries:
                    stamp = f"{timestamp(at_s)} ".encode() if is_new_line and query.get("timestamps") == "true" else b""
                    is_new_line = entry.endswith(b"\n")
                    if at_s >= since_s:
                        await response.write(stamp + entry)
                if is_last:
                    break
                await asyncio.sleep(0.2)
        return response

    async def _exec(self, request):
        """A command runs beside the container's volumes. A shell with input is taken to be ending the XCom sidecar."""
        container, socket = self._container(request), web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await socket.prepare(request)
        if "input" in request.query:
            await socket.receive()
            container.signal(signal.SIGINT)
        else:
            command, variables = container.bubblewrap("--", *request.query.getall("command"))
            process = await asyncio.create_subprocess_exec(*command, env=variables, stdout=asyncio.subprocess.PIPE)
            await socket.send_bytes(b"\x01" + (await process.communicate())[0])
        await socket.close()
        return socket
