# One run on Kubernetes, in a namespace of its own. This is the file to edit; docs/containers.md explains.
#   deploy/make-secrets.sh cartpole && $EDITOR deploy/secrets/store.env && kubectl apply -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: mqrl

resources: [kubernetes]

components:
  - kubernetes/collectors # leave it out for a run whose spaces are in its config
  # - kubernetes/gateway
  # - kubernetes/no-gpu
  - kubernetes/pods # last, as it completes the others

images:
  - {name: mqrl-learner, newName: registry.example/mqrl-learner, newTag: 0.2.0}
  - {name: mqrl-collector, newName: registry.example/mqrl-collector, newTag: 0.2.0}

configMapGenerator:
  - {name: project, files: [project/run.toml]}
  - {name: valkey, files: [redis/redis.conf]}

secretGenerator:
  - {name: passwords, envs: [.env]}
  - {name: store, envs: [secrets/store.env]}
  - {name: valkey-users, files: [secrets/users.acl]}
  # - {name: gateway-keys, files: [secrets/gateway/gateway.secret, secrets/gateway/client.allowed]}

# KEDA runs in a namespace of its own, so its address for the autoscaler has to name this one.
replacements:
  - source: {kind: Deployment, name: learner, fieldPath: metadata.namespace}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.0.metadata.url]
        options: {delimiter: ".", index: 1}
