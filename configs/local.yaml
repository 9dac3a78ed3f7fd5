# One machine with 16 GB, and no need of a GPU. It is what `make serve` runs:
# anyjev-cluster serve --config configs/local.yaml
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
        - model: ibm-granite/granite-3.3-2b-instruct
          # The prefix cache holds at least one longest prompt, at 160 KiB a token.
          max_prompt_tokens: 8000
