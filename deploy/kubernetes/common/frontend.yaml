apiVersion: apps/v1
kind: Deployment
metadata:
  name: cypris-frontend
spec:
  selector:
    matchLabels: {app: cypris-frontend}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: cypris-frontend}
    spec:
      # Kubernetes would set variables such as CYPRIS_PORT for our Services, and Cypris reads those as options.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 50  # preStop, then --drain-timeout, then the exit.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: cypris-frontend}
      containers:
        - name: frontend
          image: cypris:0.1.0
          args: [frontend, --engine, "tcp://cypris-engines:5555", --drain-timeout, "30", --log-format, json]
          env:
            - name: CYPRIS_ENGINE_KEY
              valueFrom:
                secretKeyRef: {name: cypris, key: engine-key}
            - name: CYPRIS_API_KEY
              valueFrom:
                secretKeyRef: {name: cypris, key: api-key}
          ports:
            - {name: http, containerPort: 2242}
          resources:
            requests: {cpu: "1", memory: 1Gi}  # A frontend is one event loop.
            limits: {memory: 4Gi}
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]  # It serves on until the Service has forgotten it.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: cypris
spec:
  selector: {app: cypris-frontend}
  ports:
    - {name: http, port: 2242, targetPort: http}
---
# For Prometheus and the admin routes, which are needed most when no engine serves, and so no frontend is ready.
apiVersion: v1
kind: Service
metadata:
  name: cypris-admin
spec:
  selector: {app: cypris-frontend}
  publishNotReadyAddresses: true
  ports:
    - {name: http, port: 2242, targetPort: http}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: cypris-frontend
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: cypris-frontend}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
  behavior:
    scaleDown:  # Slowly, since it ends the streams that outlast the drain.
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cypris-frontend
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow  # With no engine, none is ready.
  selector:
    matchLabels: {app: cypris-frontend}
