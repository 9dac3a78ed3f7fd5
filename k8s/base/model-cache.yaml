apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: anyjev-models
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
