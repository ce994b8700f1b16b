apiVersion: apps/v1
kind: Deployment
metadata:
  name: autoscaler
  labels: {app.kubernetes.io/name: mqrl}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/component: autoscaler}
  template:
    metadata:
      labels: {app.kubernetes.io/component: autoscaler}
    spec:
      terminationGracePeriodSeconds: 15
      containers:
        - name: mqrl
          image: mqrl-collector
          args: [autoscaler]
          env:
            - {name: MQRL_REDIS, valueFrom: {secretKeyRef: {name: passwords, key: LEARNER_REDIS}}}
          resources:
            requests: {cpu: 50m, memory: 256Mi}
---
apiVersion: v1
kind: Service
metadata: {name: autoscaler}
spec:
  selector: {app.kubernetes.io/component: autoscaler}
  ports: [{name: http, port: 9100, targetPort: http}]
