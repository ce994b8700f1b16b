# The learner on a CPU.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: learner}
    patch: |
      - {op: remove, path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu}
      - {op: remove, path: /spec/template/spec/tolerations}
  - target: {kind: Job, name: init}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/args/3, value: learner.device=cuda}
      - {op: replace, path: /spec/template/spec/containers/0/args/3, value: learner.device=auto}
