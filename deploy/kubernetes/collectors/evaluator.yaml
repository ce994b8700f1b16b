apiVersion: apps/v1
kind: Deployment
metadata:
  name: evaluator
  labels: {app.kubernetes.io/name: mqrl}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: evaluator}
  template:
    metadata:
      labels: {app.kubernetes.io/component: evaluator}
    spec:
      terminationGracePeriodSeconds: 15
      containers:
        - name: mqrl
          image: mqrl-learner
          args: [evaluator]
          env:
            - {name: MQRL_REDIS, valueFrom: {secretKeyRef: {name: passwords, key: COLLECTOR_REDIS}}}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
