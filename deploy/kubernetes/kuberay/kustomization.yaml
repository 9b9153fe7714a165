apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../common, ray-cluster.yaml]
images:
  - {name: cypris, newName: registry.example.com/cypris}  # Where you have pushed it.
