# What mqrl's pods have in common.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - {path: every-pod.yaml, target: {labelSelector: app.kubernetes.io/name=mqrl}}
  - {path: every-role.yaml, target: {labelSelector: app.kubernetes.io/name=mqrl, kind: Deployment}}
