# kubectl apply -k deploy/kubernetes/cpu; docs/deployment.md has the steps before it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: demur
resources:
  - namespace.yaml
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
  - disruption-budget.yaml
  - network-policy.yaml
images:
  - name: demur
    # Replace with your registry. This host never resolves, so no third-party image is pulled.
    newName: registry.invalid/demur
    newTag: 0.2.0
