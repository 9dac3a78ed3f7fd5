"""The environment that keeps a local Ray on this machine. It must be set before Ray is imported."""

import os
import secrets
import site
from pathlib import Path


def keep_quiet() -> None:
    """No usage reports from Ray, vLLM or the model hub, on any cluster."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_USAGE_STATS_REPORT_URL"] = "disabled"  # A head still reports that reports are off.
    for name in ("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"):
        os.environ.setdefault(name, "1")


def keep_local(ray_home: Path) -> None:
    """For a Ray that this process starts. `ray_home` becomes the home folder of both."""
    keep_quiet()
    home = Path.home()
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Or Ray finds its address by way of a public one.
    os.environ["VLLM_HOST_IP"] = "127.0.0.1"
    os.environ.setdefault("RAY_worker_niceness", "0")
    os.environ.setdefault("RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH", "anyjev_deployments.ingress.proxy_middlewares")
    # Ray Client forks a server for each connection, and gRPC's fork handlers now and then kill it before it starts.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

    # Every Serve replica listens on all interfaces, and only the token guards that port. It is kept where
    # Ray looks for it, so that the person's own scripts can connect.
    os.environ["RAY_AUTH_MODE"] = "token"
    if "RAY_AUTH_TOKEN" not in os.environ:
        token = Path(os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(home / ".ray" / "auth_token")))
        if not token.exists():
            token.parent.mkdir(parents=True, exist_ok=True)
            token.touch(mode=0o600)
            token.write_text(secrets.token_hex(32))

    # Ray asks the clouds' metadata addresses where it runs, whatever its settings, unless this file is in
    # the home folder. In the person's real one, it would make other Ray programs think they are in a cloud.
    ray_home.mkdir(parents=True, exist_ok=True)
    (ray_home / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.setdefault("XDG_CACHE_HOME", str(home / ".cache"))
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ["HOME"] = str(ray_home)
