apiVersion: v1
kind: Service
metadata: {name: valkey}
spec:
  selector: {app.kubernetes.io/component: valkey}
  ports: [{name: redis, port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: valkey}
spec:
  serviceName: valkey
  selector:
    matchLabels: {app.kubernetes.io/component: valkey}
  template:
    metadata:
      labels: {app.kubernetes.io/component: valkey}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:9.1
          command: [valkey-server]
          args: [/config/redis.conf, --bind, 0.0.0.0, --aclfile, /secrets/users.acl, --dir, /data]
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe:
            tcpSocket: {port: redis}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi} # twice maxmemory, since rewriting its file forks
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: users, mountPath: /secrets}
            - {name: data, mountPath: /data}
      volumes:
        - {name: config, configMap: {name: valkey}}
        - {name: users, secret: {secretName: valkey-users}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 8Gi}
