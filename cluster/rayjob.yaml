# A KubeRay job: the driver on a head with no GPU, and two ranks on one worker. Needs KubeRay 1.6 or later.
# Build cluster/Dockerfile, push it, put its name in the two `image` fields, and:
#   kubectl apply -f cluster/rayjob.yaml
# KubeRay makes the Kubernetes Job that carries the logs only once the cluster is ready. So watch until the job's
# status is RUNNING or later, and then read them:
#   kubectl get rayjob tp-runtime --watch
#   kubectl logs -f job/tp-runtime
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tp-runtime
spec:
  entrypoint: >-
    python /opt/tp-runtime/cluster/job.py HuggingFaceTB/SmolLM2-135M-Instruct
    -tp 2 --engine cuda --prompt Hello
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0" # the Dockerfile's RAY_VERSION
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: head
              image: tp-runtime:0.1.0
              resources:
                requests: { cpu: "4", memory: 16Gi }
                limits: { cpu: "4", memory: 16Gi }
    workerGroupSpecs:
      - groupName: gpus
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: tp-runtime:0.1.0
                resources:
                  requests: { cpu: "8", memory: 64Gi, nvidia.com/gpu: "2" }
                  limits: { cpu: "8", memory: 64Gi, nvidia.com/gpu: "2" }
