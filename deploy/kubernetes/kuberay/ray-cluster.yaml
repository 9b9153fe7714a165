# One engine whose ranks span machines: here two, with four cards each. It needs the KubeRay operator.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: cypris-ray
spec:
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      include-dashboard: "false"
      disable-usage-stats: "true"
      object-store-memory: "83886080"  # The least. Cypris keeps nothing there.
    template:
      metadata:
        labels: {app: cypris-engine}
      spec:
        enableServiceLinks: false
        automountServiceAccountToken: false
        shareProcessNamespace: true  # Ray knows the engine by its process id.
        terminationGracePeriodSeconds: 60
        securityContext: &pod-security
          runAsNonRoot: true
          fsGroup: 10001
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray-head
            image: cypris:0.1.0
            env:
              - &ray-mode {name: RAY_AUTH_MODE, value: token}
              - &ray-token
                name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: cypris, key: ray-token}
            ports:
              - {name: gcs-server, containerPort: 6379}
            resources:
              requests: {cpu: "1", memory: 2Gi}
              limits: {memory: 4Gi}
            volumeMounts:
              - &ray-sockets {name: ray, mountPath: /tmp/ray}
            # KubeRay's own probes ask Ray's dashboard agent, which the image lacks.
            livenessProbe: &head-listens
              tcpSocket: {port: gcs-server}
              failureThreshold: 12
            readinessProbe: *head-listens
            lifecycle: &outlast-the-drain
              preStop:
                exec:
                  command: [sleep, "45"]
            securityContext: &security
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
          # In a container of its own: until the workers have joined it exits, and is started again beside a living head.
          - name: engine
            image: cypris:0.1.0
            args:
              - engine
              - Qwen/Qwen3-235B-A22B-FP8
              - --engine=tcp://0.0.0.0:5555
              - --device=cuda
              - --distributed-executor-backend=ray
              - --tensor-parallel-size=4
              - --pipeline-parallel-size=2
              - --drain-timeout=30
              - --log-format=json
            env:
              - *ray-mode
              - *ray-token
              - name: POD_IP
                valueFrom:
                  fieldRef: {fieldPath: status.podIP}
              - {name: RAY_ADDRESS, value: "$(POD_IP):6379"}
              - name: CYPRIS_ENGINE_KEY
                valueFrom:
                  secretKeyRef: {name: cypris, key: engine-key}
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: cypris, key: hf-token, optional: true}
            ports:
              - {name: link, containerPort: 5555}
            resources:
              requests: {cpu: "2", memory: 2Gi}
              limits: {memory: 8Gi}
            volumeMounts: [*ray-sockets]
            startupProbe:  # Two hours to download and load.
              exec:
                command: [cypris, probe, "--engine=tcp://127.0.0.1:5555", --ready]
              timeoutSeconds: 10
              failureThreshold: 720
            livenessProbe:
              exec:
                command: [cypris, probe, "--engine=tcp://127.0.0.1:5555"]
              periodSeconds: 30
              timeoutSeconds: 10
              failureThreshold: 10
            readinessProbe:
              exec:
                command: [cypris, probe, "--engine=tcp://127.0.0.1:5555", --ready]
              timeoutSeconds: 10
            securityContext: *security
        volumes:
          - {name: ray, emptyDir: {}}
  workerGroupSpecs:
    - groupName: cards
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams:
        node-manager-port: "6380"
        object-store-memory: "83886080"
      template:
        spec:
          enableServiceLinks: false
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: 60
          securityContext: *pod-security
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: cypris:0.1.0
              env: [*ray-mode, *ray-token]
              resources:
                requests: {cpu: "16", memory: 64Gi}
                limits: {nvidia.com/gpu: 4, memory: 128Gi}
              volumeMounts:
                - {name: cache, mountPath: /cache}
                - {name: shared-memory, mountPath: /dev/shm}
              livenessProbe: &node-listens
                tcpSocket: {port: 6380}
                failureThreshold: 12
              readinessProbe: *node-listens
              lifecycle: *outlast-the-drain
              securityContext: *security
          volumes:
            - {name: cache, emptyDir: {}}  # With a claim that all share, a new pod need not download again.
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
# Whoever reaches Ray, gloo or NCCL can run code, so these pods admit only one another, and frontends to the link.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cypris-ray
spec:
  podSelector:
    matchLabels: {ray.io/cluster: cypris-ray}
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: cypris-ray}
