# One machine without a GPU: anyjev-cluster serve --config configs/local.yaml
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: anyjev
    route_prefix: /
    import_path: anyjev_deployments:build
    args:
      encoder:
        model: sentence-transformers/all-MiniLM-L6-v2
      models:
        - model: HuggingFaceTB/SmolLM2-1.7B-Instruct
          engine: torch
          gpus: 0
