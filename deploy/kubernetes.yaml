# Three nodes, each on a machine of its own. Build the Dockerfile, put your image's name below, and then:
#   kubectl create secret generic leveret --from-literal=cluster-secret="$(openssl rand -hex 32)" --from-literal=password=...
#   kubectl apply -f deploy/kubernetes.yaml
---
# For clients. It leads only to nodes that pass /health.
apiVersion: v1
kind: Service
metadata:
  name: leveret
spec:
  selector: { app: leveret }
  ports:
    - { name: amqp, port: 5672 }
    - { name: http, port: 15672 }
---
# For the nodes, which have to find one another before any of them is ready.
apiVersion: v1
kind: Service
metadata:
  name: leveret-peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: leveret }
  ports:
    - { name: peers, port: 25672 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: leveret
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: leveret }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: leveret
spec:
  serviceName: leveret-peers
  replicas: 3
  # No node is ready alone, so all start at once. An update still takes them one by one.
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: leveret }
  template:
    metadata:
      labels: { app: leveret }
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext: { runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch }
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: { app: leveret }
      containers:
        - name: leveret
          image: leveret:0.2.0
          env:
            - name: LEVERET_NODE
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            - name: LEVERET_PEERS
              value: leveret-0=leveret-0.leveret-peers:25672,leveret-1=leveret-1.leveret-peers:25672,leveret-2=leveret-2.leveret-peers:25672
            - name: LEVERET_PEER_LISTEN
              value: 0.0.0.0:25672
            - name: LEVERET_CLUSTER_SECRET
              valueFrom: { secretKeyRef: { name: leveret, key: cluster-secret } }
            - name: LEVERET_DEFAULT_USER
              value: admin
            - name: LEVERET_DEFAULT_PASS
              valueFrom: { secretKeyRef: { name: leveret, key: password } }
          ports:
            - { name: amqp, containerPort: 5672 }
            - { name: http, containerPort: 15672 }
            - { name: peers, containerPort: 25672 }
          # There is no liveness probe: a node without a majority fails /health, and a restart would not help it.
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 1Gi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/leveret }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
