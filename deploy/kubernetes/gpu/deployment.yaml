apiVersion: apps/v1
kind: Deployment
metadata:
  name: demur
  namespace: demur
spec:
  replicas: 2
  strategy:
    # An update must not wait for a spare GPU.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: demur
          image: demur-gpu
          args: [serve, --device, cuda]
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 8Gi, nvidia.com/gpu: "1"}
