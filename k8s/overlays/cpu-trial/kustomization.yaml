# One router and one CPU replica, to try the deployment without a GPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
images:
  - {name: anyjev-cluster, newTag: 0.1.0-torch}
patches:
  - path: serve-config.yaml
    target: {kind: RayService}
