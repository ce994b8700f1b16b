# The fields of KEDA's ScaledObject that deploy/ uses, so that an API server without KEDA takes one.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: scaledobjects.keda.sh}
spec:
  group: keda.sh
  scope: Namespaced
  names: {kind: ScaledObject, plural: scaledobjects}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [scaleTargetRef, triggers]
              properties:
                scaleTargetRef: {type: object, required: [name], properties: {name: {type: string}}}
                minReplicaCount: {type: integer}
                maxReplicaCount: {type: integer}
                fallback:
                  type: object
                  required: [failureThreshold, replicas]
                  properties: {failureThreshold: {type: integer}, replicas: {type: integer}}
                # The test has the API server check this part as a real HorizontalPodAutoscaler.
                advanced: {type: object, x-kubernetes-preserve-unknown-fields: true}
                triggers:
                  type: array
                  items:
                    type: object
                    required: [type, metadata]
                    properties:
                      type: {type: string}
                      metricType: {type: string, enum: [AverageValue, Value]}
                      metadata: {type: object, additionalProperties: {type: string}}
