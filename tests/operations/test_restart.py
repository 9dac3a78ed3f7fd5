"""Three Ray nodes whose head keeps its state in Redis, as under KubeRay, and a restart of all of them."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import yaml
from support.local import body, eventually
from support.planted import ENGINE
from support.servers import Redis, free_port
from support.synthetic import choice


@pytest.mark.long
def test_after_a_restart_only_the_nodes_new_key_and_redis_password_count(tmp_path, monkeypatch):
    from ray.cluster_utils import Cluster

    http_port, gcs_port, dashboard_port = free_port(), free_port(), free_port()
    url = f"http://127.0.0.1:{http_port}"

    def status(key):
        with suppress(httpx.TransportError):
            headers = {"Authorization": f"Bearer {key}"}
            return httpx.post(f"{url}/v1/systemone", json=body("x", choice(3)), headers=headers, timeout=60).status_code

    @contextmanager
    def nodes(key, password):
        monkeypatch.setenv("ANYJEV_API_KEYS", key)
        monkeypatch.setenv("ANYJEV_REDIS_PASSWORD", password)
        profiles.client.config_set("requirepass", password)
        head = {"gcs_server_port": gcs_port, "redis_password": Redis.PASSWORD, "dashboard_port": dashboard_port}
        cluster = Cluster(True, head_node_args=head | {"include_dashboard": True, "dashboard_host": "127.0.0.1"})
        try:
            for part in ("router", "replica"):
                cluster.add_node(resources={part: 1}, wait=False)
            yield
        finally:
            for node in cluster.list_all_nodes():
                node.kill_all_processes(check_alive=False, wait=True)

    with ExitStack() as stack:
        for name in ("profiles", "ray"):
            (tmp_path / name).mkdir()
        stack.callback((profiles := Redis(tmp_path / "profiles")).kill)
        stack.callback((rays := Redis(tmp_path / "ray", "--appendonly", "no")).kill)
        monkeypatch.setenv("RAY_REDIS_ADDRESS", f"127.0.0.1:{rays.port}")
        monkeypatch.setenv("ANYJEV_REDIS_URL", f"redis://127.0.0.1:{profiles.port}")
        model = {"model": "planted", "engine": ENGINE, "gpus": 0, "resources": {"replica": 1}}
        args = {"require_keys": True, "router_resources": {"router": 1}, "models": [model]}
        config = {
            "proxy_location": "HeadOnly",
            "http_options": {"host": "127.0.0.1", "port": http_port},
            "applications": [{"name": "anyjev", "import_path": "anyjev_deployments:build", "args": args}],
        }
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))

        with nodes("old-key", "old-password"):
            deploy = [Path(sys.executable).with_name("serve"), "deploy", tmp_path / "config.yaml"]
            subprocess.run([*deploy, "-a", f"http://127.0.0.1:{dashboard_port}"], check=True)
            eventually(lambda: status("old-key") == 200, 200, pause=1)
            assert status("new-key") == 401
        with nodes("new-key", "new-password"):  # Nothing is deployed again.
            eventually(lambda: status("new-key") == 200, 300, pause=1)
            assert status("old-key") == 401
            eventually(lambda: httpx.get(f"{url}/healthz").json() == {"status": "ok", "store": "ok"})
