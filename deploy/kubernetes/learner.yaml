apiVersion: apps/v1
kind: Deployment
metadata:
  name: learner
  labels: {app.kubernetes.io/name: mqrl}
spec:
  replicas: 1 # a second one is a standby
  strategy: {type: Recreate} # a rolling update would wait for a spare GPU
  selector:
    matchLabels: {app.kubernetes.io/component: learner}
  template:
    metadata:
      labels: {app.kubernetes.io/component: learner}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        karpenter.sh/do-not-disrupt: "true"
    spec:
      terminationGracePeriodSeconds: 45 # the supervisor gives the learner 20 s to save
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: mqrl
          image: mqrl-learner
          args: [learner]
          env:
            - {name: MQRL_REDIS, valueFrom: {secretKeyRef: {name: passwords, key: LEARNER_REDIS}}}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {nvidia.com/gpu: 1}
