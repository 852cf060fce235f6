"""The process that makes every call to Kubernetes for the executor. It loads no Airflow."""
