# The Redis that holds the profiles.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namePrefix: anyjev-
labels:
  - pairs: {app: anyjev-redis}
    includeSelectors: true
resources:
  - ../redis
