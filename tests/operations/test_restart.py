"""Two Ray nodes whose head keeps its state in Redis, as under KubeRay, and a restart of both."""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest
from support.local import body, eventually
from support.planted import ENGINE
from support.servers import Redis, free_port
from support.synthetic import choice

# What `serve deploy` has Ray's dashboard do, so that the head builds the application.
DEPLOY = """
import sys, ray
from ray import serve
from ray.serve.schema import ServeDeploySchema
config = ServeDeploySchema.model_validate_json(sys.argv[2])
ray.init(address=sys.argv[1], log_to_driver=False)
serve.start("HeadOnly", config.http_options.model_dump(include={"host", "port"}))
serve.context._get_global_client().deploy_apps(config)
"""


def agent_ports():
    """A raylet gives its agents only 15 s to choose their own, which a busy machine misses."""
    names = ("metrics_agent", "metrics_export", "dashboard_agent_listen", "runtime_env_agent")
    return {f"{name}_port": free_port() for name in names}


@pytest.mark.long
def test_after_a_restart_only_the_nodes_new_key_and_redis_password_count(tmp_path, monkeypatch):
    from ray.cluster_utils import Cluster

    http_port, gcs_port = free_port(), free_port()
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
        head = {"gcs_server_port": gcs_port, "redis_password": Redis.PASSWORD, "include_dashboard": False}
        cluster = Cluster(True, head_node_args=head | agent_ports())
        try:
            cluster.add_node(resources={"router": 1, "replica": 1}, wait=False, **agent_ports())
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

        with nodes("old-key", "old-password"):
            subprocess.run([sys.executable, "-c", DEPLOY, f"127.0.0.1:{gcs_port}", json.dumps(config)], check=True)
            eventually(lambda: status("old-key") == 200, 200, pause=1)
            assert status("new-key") == 401
        with nodes("new-key", "new-password"):  # Nothing is deployed again.
            eventually(lambda: status("new-key") == 200, 300, pause=1)
            assert status("old-key") == 401
            eventually(lambda: httpx.get(f"{url}/healthz").json() == {"status": "ok", "store": "ok"})
