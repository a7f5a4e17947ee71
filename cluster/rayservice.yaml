# The server on Ray Serve: 1 to 4 replicas of two ranks, each on a worker pod that starts on demand.
# Needs KubeRay 1.6 or later. Build cluster/Dockerfile, push it, put its name in the two `image` fields, and:
#   kubectl create secret generic tp-runtime --from-literal=api-key=choose-a-secret --from-file=tenants.toml
#   kubectl apply -f cluster/rayservice.yaml
# Once `kubectl get rayservice tp-runtime` shows it running, clients use http://tp-runtime-serve-svc:8000/v1.
# For adapters, mount one shared volume in the workers, and add its path to `args` as `adapter_dir`.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: tp-runtime
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
    applications:
      - name: tp-runtime
        import_path: tp_runtime.ray.serve:build_openai_app
        args:
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          tensor_parallel_size: 2
          tenants: /etc/tp-runtime/tenants.toml
          deployment_config:
            autoscaling_config: { min_replicas: 1, max_replicas: 4 }
  rayClusterConfig:
    rayVersion: "2.61.0" # the Dockerfile's RAY_VERSION
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams: { num-cpus: "0" } # so that replicas run beside their ranks
      template:
        spec:
          enableServiceLinks: false
          containers:
            - name: head
              image: tp-runtime:0.1.0
              env: &key
                - name: TP_RUNTIME_API_KEY
                  valueFrom:
                    secretKeyRef: { name: tp-runtime, key: api-key }
              ports:
                - { name: gcs-server, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: serve, containerPort: 8000 }
              resources:
                requests: { cpu: "4", memory: 16Gi }
                limits: { cpu: "4", memory: 16Gi }
    workerGroupSpecs:
      - groupName: gpus
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            enableServiceLinks: false
            containers:
              - name: worker
                image: tp-runtime:0.1.0
                env: *key
                resources:
                  requests: { cpu: "8", memory: 64Gi, nvidia.com/gpu: "2" }
                  limits: { cpu: "8", memory: 64Gi, nvidia.com/gpu: "2" }
                volumeMounts:
                  - { name: tenants, mountPath: /etc/tp-runtime, readOnly: true }
            volumes:
              - name: tenants
                secret:
                  secretName: tp-runtime
                  items: [{ key: tenants.toml, path: tenants.toml }]
