apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: anyjev-ray
spec:
  podSelector:
    matchLabels: {anyjev/part: ray}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {anyjev/part: ray}
    # The API, which its keys guard, and the metrics.
    - ports:
        - {port: 8000}
        - {port: 8080}
    # The operator deploys through Ray's dashboard.
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {port: 8265}
    # Ray Client can run any code, so a pod must ask for it by this label, and have the token.
    - from:
        - podSelector:
            matchLabels: {anyjev/ray-client: "true"}
      ports:
        - {port: 10001}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: anyjev-redis
spec:
  podSelector:
    matchLabels: {anyjev/part: redis}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {anyjev/part: ray}
      ports:
        - {port: 6379}
