# A number, since Kubernetes cannot count the pods that a RayCluster wants. With one pod in a group, a node
# drain waits until that pod is deleted by hand.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: anyjev-routers
spec:
  minAvailable: 1
  selector:
    matchLabels: {anyjev/part: ray, ray.io/group: routers}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: anyjev-replicas
spec:
  minAvailable: 1
  selector:
    matchLabels: {anyjev/part: ray, ray.io/group: replicas}
