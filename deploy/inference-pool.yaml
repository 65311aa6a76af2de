# Puts the replicas of kubernetes.yaml behind a gateway that has the Gateway API Inference
# Extension, as llm-d does. Install the gateway and the endpoint picker by their own charts.
#
# The picker sends no key, so give the replicas TOKENWIRE_KEYLESS=metrics,render, and have the
# gateway's route pass on only /v1/chat/completions and the other paths that callers need.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: tokenwire
spec:
  selector:
    matchLabels: {app: tokenwire}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: tokenwire-epp
    port: {number: 9002}
    failureMode: FailOpen
