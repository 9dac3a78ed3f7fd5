# Not complete by itself: an overlay adds the Serve config, the image and the workers' resources.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: anyjev
resources:
  - rayservice.yaml
  - profile-store
  - ray-store
  - model-cache.yaml
  - disruption-budget.yaml
  - network-policy.yaml
configurations:
  - images.yaml
