apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
  labels: {app.kubernetes.io/name: mqrl}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/component: gateway}
    spec:
      terminationGracePeriodSeconds: 15
      containers:
        - name: mqrl
          image: mqrl-collector
          args: [gateway, --bind, "tcp://0.0.0.0:5555", --keys, /secrets]
          env:
            - {name: MQRL_REDIS, valueFrom: {secretKeyRef: {name: passwords, key: COLLECTOR_REDIS}}}
          resources:
            requests: {cpu: "1", memory: 512Mi}
          ports: [{name: simulators, containerPort: 5555}]
          volumeMounts: [{name: keys, mountPath: /secrets, readOnly: true}]
      volumes:
        - {name: keys, secret: {secretName: gateway-keys, defaultMode: 0440}}
---
apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  type: ClusterIP # LoadBalancer, for simulators outside the cluster
  selector: {app.kubernetes.io/component: gateway}
  sessionAffinity: ClientIP # an episode lives in one gateway, and should outlast a reconnection
  ports: [{name: simulators, port: 5555, targetPort: simulators}]
