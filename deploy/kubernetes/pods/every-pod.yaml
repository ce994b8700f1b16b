apiVersion: apps/v1
kind: Deployment # the Job too: the patch's target chooses
metadata: {name: any}
spec:
  template:
    metadata:
      labels: {app.kubernetes.io/name: mqrl}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true # so that the pod's first process reaps what a simulator leaves behind
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mqrl
          envFrom: [{secretRef: {name: store}}]
          env:
            - {name: MQRL_RUN, valueFrom: {secretKeyRef: {name: passwords, key: RUN_NAME}}}
            - {name: MQRL_LOG_FORMAT, value: json}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: project, mountPath: /project}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: project, configMap: {name: project}}
        - {name: tmp, emptyDir: {}}
