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
          args: [init, run.toml]
          resources:
            requests: {cpu: 500m, memory: 1Gi}
