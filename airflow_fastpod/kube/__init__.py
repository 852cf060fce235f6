"""The client of the Kubernetes API that the launcher and the commands share. It loads no Airflow."""
