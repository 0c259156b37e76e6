# Only namespaces that you label may call: those of the ingress and of Prometheus.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: demur
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: demur}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {demur-access: "true"}
      ports:
        - {port: http}
