# kubectl apply -k deploy/kubernetes/gpu: the same, with one NVIDIA GPU for each pod.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../cpu]
images:
  # Built with --build-arg EXTRAS=all. The base has already rewritten the name `demur`, so the
  # patch sets another.
  - name: demur-gpu
    newName: registry.invalid/demur  # Replace with your registry.
    newTag: 0.2.0-gpu
patches:
  - path: deployment.yaml
  # CPU utilisation does not reflect GPU load, so the replica count is fixed.
  - patch: |-
      $patch: delete
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata: {name: demur, namespace: demur}
