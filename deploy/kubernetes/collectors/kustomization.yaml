# The roles of a run that has a Python environment.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [collector.yaml, autoscaler.yaml, keda.yaml, evaluator.yaml]
