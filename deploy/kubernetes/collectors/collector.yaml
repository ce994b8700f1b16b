# One collector a pod. KEDA sets the replicas, so they are not given here.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: collector
  labels: {app.kubernetes.io/name: mqrl}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: collector}
  template:
    metadata:
      labels: {app.kubernetes.io/component: collector}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
    spec:
      terminationGracePeriodSeconds: 15 # it sends its last segment in 3 s, well inside a spot notice
      tolerations:
        - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
        - {key: kubernetes.azure.com/scalesetpriority, value: spot, effect: NoSchedule}
        # Replaced after half a minute on a node that has vanished, and not after five.
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions: [{key: karpenter.sh/capacity-type, operator: In, values: [spot]}]
            - weight: 100
              preference:
                matchExpressions: [{key: eks.amazonaws.com/capacityType, operator: In, values: [SPOT]}]
            - weight: 100
              preference:
                matchExpressions: [{key: cloud.google.com/gke-spot, operator: In, values: ["true"]}]
            - weight: 100
              preference:
                matchExpressions: [{key: kubernetes.azure.com/scalesetpriority, operator: In, values: [spot]}]
      containers:
        - name: mqrl
          image: mqrl-collector
          args: [collector, --count, "1"]
          env:
            - {name: MQRL_REDIS, valueFrom: {secretKeyRef: {name: passwords, key: COLLECTOR_REDIS}}}
          resources:
            requests: {cpu: "1", memory: 512Mi}
