# The server in one Kubernetes pod, which holds its ranks too. Build cluster/Dockerfile, push it, put its name in `image`, and:
#   kubectl create secret generic tp-runtime --from-literal=api-key=choose-a-secret --from-file=tenants.toml
#   kubectl apply -f cluster/serve.yaml
# Once a change to the secret has reached the pod, this makes the server read the tenants again:
#   kubectl exec deploy/tp-runtime -- sh -c 'kill -HUP 1'
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tp-runtime
spec:
  replicas: 1
  selector:
    matchLabels: { app: tp-runtime }
  template:
    metadata:
      labels: { app: tp-runtime }
    spec:
      terminationGracePeriodSeconds: 330 # more than --drain-timeout
      enableServiceLinks: false
      containers:
        - name: server
          image: tp-runtime:0.1.0
          command: [tp-runtime, serve, HuggingFaceTB/SmolLM2-135M-Instruct]
          args: [--tensor-parallel-size=2, --engine=cuda, --host=0.0.0.0, --tenants=/etc/tp-runtime/tenants.toml]
          env:
            - name: TP_RUNTIME_API_KEY
              valueFrom:
                secretKeyRef: { name: tp-runtime, key: api-key }
          ports:
            - { name: http, containerPort: 8000 }
          # The port opens when the model has loaded. /live stays 200 while ranks are replaced, however long that takes.
          startupProbe:
            httpGet: { path: /live, port: http }
            periodSeconds: 5
            failureThreshold: 360
          livenessProbe:
            httpGet: { path: /live, port: http }
            timeoutSeconds: 10
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: "8", memory: 64Gi, nvidia.com/gpu: "2" }
            limits: { cpu: "8", memory: 64Gi, nvidia.com/gpu: "2" }
          volumeMounts:
            - { name: tenants, mountPath: /etc/tp-runtime, readOnly: true }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - name: tenants
          secret:
            secretName: tp-runtime
            items: [{ key: tenants.toml, path: tenants.toml }]
        - name: shm # NCCL needs more than the default 64 MB
          emptyDir: { medium: Memory }
---
apiVersion: v1
kind: Service
metadata:
  name: tp-runtime
spec:
  selector: { app: tp-runtime }
  ports:
    - { port: 8000, targetPort: http }
