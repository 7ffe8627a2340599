# The fields of an InferencePool that kvbus reads or its chart writes. A real cluster has the Inference Extension's CRD.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferencepools.inference.networking.k8s.io
  annotations:
    api-approved.kubernetes.io: unapproved, a stand-in for tests
spec:
  group: inference.networking.k8s.io
  scope: Namespaced
  names: {kind: InferencePool, plural: inferencepools}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [selector, targetPorts, endpointPickerRef]
              properties:
                selector:
                  type: object
                  properties:
                    matchLabels: {type: object, additionalProperties: {type: string}}
                targetPorts:
                  type: array
                  items: &port
                    type: object
                    properties:
                      number: {type: integer}
                endpointPickerRef:
                  type: object
                  properties:
                    name: {type: string}
                    port: *port
