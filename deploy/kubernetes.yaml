# Two replicas with a GPU each. Push the image of deploy/Dockerfile and name it below, then:
#   kubectl create secret generic tokenwire --from-literal=api-key=...
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenwire
spec:
  replicas: 2
  selector:
    matchLabels: {app: tokenwire}
  template:
    metadata:
      labels: {app: tokenwire}
    spec:
      # Kubernetes would otherwise set TOKENWIRE_* variables for the services, which are options here.
      enableServiceLinks: false
      # The drain's delay and grace, and time for the engine to stop.
      terminationGracePeriodSeconds: 90
      containers:
        - name: tokenwire
          image: tokenwire:latest
          args:
            - HuggingFaceTB/SmolLM2-360M-Instruct
            - --drain-delay=10
            - --drain-grace=60
            - --max-connection-age=300 # Makes clients look up new replicas.
          env:
            - name: TOKENWIRE_API_KEY
              valueFrom:
                secretKeyRef: {name: tokenwire, key: api-key}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
          startupProbe:
            grpc: {port: 50051}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            grpc: {port: 50051}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            grpc: {port: 50051, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory # vLLM's workers talk through it.
          emptyDir: {medium: Memory}
---
# Headless, so that gRPC clients see every replica: Client("dns:///tokenwire-grpc:50051").
apiVersion: v1
kind: Service
metadata:
  name: tokenwire-grpc
spec:
  clusterIP: None
  selector: {app: tokenwire}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: v1
kind: Service
metadata:
  name: tokenwire-rest
spec:
  selector: {app: tokenwire}
  ports:
    - {name: http, port: 8000, targetPort: http}
