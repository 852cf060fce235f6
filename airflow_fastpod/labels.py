"""Labels and annotations on worker pods. Live pods outlast an upgrade, so these never change."""

# Stock's. Both executors write and read them, which lets each adopt the other's pods.
OWNER_LABEL = "airflow-worker"
EXECUTOR_LABEL = "kubernetes_executor"
DONE_LABEL = "airflow_executor_done"
REVOKED_LABEL = "airflow_pod_revoked"

OUR_PREFIX = "airflow-fastpod/"
LAUNCH_ANNOTATION = OUR_PREFIX + "launch"
SHAPE_ANNOTATION = OUR_PREFIX + "shape"
