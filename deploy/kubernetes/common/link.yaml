# Its name resolves to every engine, and a frontend connects to them all.
apiVersion: v1
kind: Service
metadata:
  name: cypris-engines
spec:
  clusterIP: None
  # Engines tell frontends themselves when they load or drain, and one that drains must stay in reach.
  publishNotReadyAddresses: true
  selector: {app: cypris-engine}
  ports:
    - {name: link, port: 5555, targetPort: link}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cypris-engines
spec:
  podSelector:
    matchLabels: {app: cypris-engine}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: cypris-frontend}
      ports: [{port: link}]
