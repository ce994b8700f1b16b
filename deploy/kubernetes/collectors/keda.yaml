# KEDA's Redis scalers add replicas as a backlog grows, which is the wrong way for producers. This one
# copies the autoscaler's count.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: collector}
spec:
  scaleTargetRef: {name: collector}
  minReplicaCount: 1
  maxReplicaCount: 4096 # the run's autoscale.max is the limit that counts
  # With no count for about three minutes, as when the run has finished.
  fallback: {failureThreshold: 12, replicas: 1}
  advanced:
    horizontalPodAutoscalerConfig:
      # The autoscaler has already damped the count. A second delay would make it misjudge each step.
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 0
          policies: [{type: Pods, value: 4096, periodSeconds: 15}]
        scaleDown:
          stabilizationWindowSeconds: 0
  triggers:
    - type: metrics-api
      metricType: AverageValue
      metadata:
        url: http://autoscaler.mqrl.svc:9100/scale
        valueLocation: collectors
        targetValue: "1"
