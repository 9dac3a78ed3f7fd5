# The Redis that holds Ray's own state, apart so that neither can fill or stall the other.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namePrefix: anyjev-ray-
labels:
  - pairs: {app: anyjev-ray-redis}
    includeSelectors: true
resources:
  - ../redis
