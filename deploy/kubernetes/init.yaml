# Records the run, or its new settings. A Job cannot be changed, so it removes itself for the next apply.
apiVersion: batch/v1
kind: Job
metadata:
  name: init
  labels: {app.kubernetes.io/name: mqrl}
spec:
  ttlSecondsAfterFinished: 120
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: mqrl
          image: mqrl-learner
          # With cuda, a learner that cannot use its GPU stops and says why, instead of training on the CPU.
          args: [init, run.toml, --set, learner.device=cuda]
          resources:
            requests: {cpu: 500m, memory: 1Gi}
