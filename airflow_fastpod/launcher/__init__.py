"""The process that talks to Kubernetes, so that the scheduler never waits for it. It loads no Airflow."""
