# Replicas of one model, each on one machine. For more cards each, raise --tensor-parallel-size and nvidia.com/gpu.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: cypris-engine
spec:
  replicas: 2
  serviceName: cypris-engines
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: cypris-engine}
  template:
    metadata:
      labels: {app: cypris-engine}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45  # --drain-timeout, then the exit.
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: engine
          image: cypris:0.1.0
          args:
            - engine
            - Qwen/Qwen3-8B
            - --engine=tcp://0.0.0.0:5555
            - --device=cuda
            - --tensor-parallel-size=1
            - --drain-timeout=30
            - --log-format=json
          env:
            - name: CYPRIS_ENGINE_KEY
              valueFrom:
                secretKeyRef: {name: cypris, key: engine-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: cypris, key: hf-token, optional: true}
          ports:
            - {name: link, containerPort: 5555}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1, memory: 32Gi}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
          startupProbe:  # Half an hour to download and load.
            exec:
              command: [cypris, probe, "--engine=tcp://127.0.0.1:5555", --ready]
            timeoutSeconds: 10
            failureThreshold: 180
          livenessProbe:  # Patient, since Cypris restarts its workers and its core by itself.
            exec:
              command: [cypris, probe, "--engine=tcp://127.0.0.1:5555"]
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 10
          readinessProbe:
            exec:
              command: [cypris, probe, "--engine=tcp://127.0.0.1:5555", --ready]
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: shared-memory  # For NCCL.
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cypris-engine
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: cypris-engine}
