# Values for the official Airflow chart. Add them to your own:
#   helm upgrade airflow apache-airflow/airflow -f your-values.yaml -f deploy/helm-values.yaml

# The stock name stays. With any other, many chart versions drop the pod template or the scheduler's rights.
executor: KubernetesExecutor

images:
  airflow:
    # The image built from this project's Dockerfile.
    repository: my-airflow
    tag: 1.0-fastpod

scheduler:
  # Not the top-level `env`, which also reaches worker pods. Helm replaces lists, so add your own entries here.
  env:
    - name: AIRFLOW__CORE__EXECUTOR
      value: "KubernetesExecutor:airflow_fastpod.FastPodKubernetesExecutor"
