# For KubeRay 1.6 or later. NOT RUN: docs/clusters.md says how it was checked.
# Build the Dockerfile with `ray[default]` and wget added (KubeRay's probes need both), put
# that image's name below, and then:
#   kubectl create secret generic baton-api-key --from-literal=key=...
#   kubectl apply -f configs/launchers/kuberay.yaml
#   kubectl exec service/baton -- baton serve --config /etc/baton/baton.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: baton
data:
  baton.yaml: |
    ray_address: 127.0.0.1
    host: 0.0.0.0
    failover_timeout: 600
    model: Qwen/Qwen3-8B
    device: cuda
    max_model_len: 16K
    num_workers: 2
    num_postprocess_workers: 2
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: baton
spec:
  rayVersion: 2.61.0
  authOptions:
    mode: token               # the operator makes the token, and gives it to every pod
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"           # the head runs the router, and no worker
      disable-usage-stats: "true"
    template:
      metadata:
        labels:
          baton: router
      spec:
        containers:
          - name: head
            image: registry.example.com/baton:latest
            env:
              - {name: RAY_USAGE_STATS_REPORT_URL, value: nowhere}
              - {name: RAY_worker_niceness, value: "0"}
              - name: BATON_API_KEY
                valueFrom:
                  secretKeyRef: {name: baton-api-key, key: key}
            resources:
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts:
              - {name: config, mountPath: /etc/baton}
        volumes:
          - name: config
            configMap: {name: baton}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: registry.example.com/baton:latest
              env:
                - {name: RAY_worker_niceness, value: "0"}
              resources:
                limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: "1"}
---
apiVersion: v1
kind: Service
metadata:
  name: baton
spec:
  selector:
    baton: router
  ports:
    - {name: http, port: 8000}
