# Two replicas with a GPU each. Push the image of deploy/Dockerfile and name it below, then:
#   kubectl create secret generic tokenwire --from-literal=api-key=... --from-literal=hf-token=... \
#       --from-literal=redis-password=$(openssl rand -hex 16)
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenwire
spec:
  replicas: 2
  # Stop an old pod before starting a new one, so that a rollout needs no spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 2400 # Longer than the startup probe allows for a download.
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
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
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
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: tokenwire, key: redis-password}
            # A follow-up to a stored response may reach either replica.
            - {name: TOKENWIRE_RESPONSE_STORE, value: "redis://:$(REDIS_PASSWORD)@tokenwire-redis:6379"}
            - name: HF_TOKEN # Only a private or gated model needs it.
              valueFrom:
                secretKeyRef: {name: tokenwire, key: hf-token, optional: true}
            - {name: HF_HOME, value: /cache/huggingface}
            - {name: VLLM_CACHE_ROOT, value: /cache/vllm}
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
            # Shared memory counts as the pod's memory. Raise both for a large model.
            requests: {cpu: "4", memory: 24Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: shared-memory # vLLM's workers talk through it.
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: cache
          persistentVolumeClaim: {claimName: tokenwire-cache}
---
# Weights and compiled kernels, so that a restart neither downloads nor compiles. Replicas on
# different nodes share it, so name a storage class that allows that. With none, use a hostPath.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tokenwire-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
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
---
# The stored responses of both replicas. They last until this pod restarts, and when it is full the
# oldest make room.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenwire-redis
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: tokenwire-redis}
  template:
    metadata:
      labels: {app: tokenwire-redis}
    spec:
      containers:
        - name: redis
          image: redis:7.2
          args: [--requirepass, $(REDIS_PASSWORD), --save, "", --maxmemory, 1gb, --maxmemory-policy, allkeys-lru]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: tokenwire, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
          resources:
            requests: {cpu: 100m, memory: 1536Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: tokenwire-redis
spec:
  selector: {app: tokenwire-redis}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
