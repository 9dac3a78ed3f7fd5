"""The Serve deployments: all that imports Ray."""
