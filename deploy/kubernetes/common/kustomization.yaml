# The frontends, and the way to the engines. Apply ../statefulset or ../kuberay, which add those.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [frontend.yaml, link.yaml]
