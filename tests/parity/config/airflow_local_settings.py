# The DAG processor would import this again for each callback, and the API server fails if two threads do so at once.
import kubernetes.client  # noqa: F401
from httpx._config import DEFAULT_TIMEOUT_CONFIG

# Airflow 3.0 has no option for this. Its worker would repeat a slow call, be refused, and kill its task.
DEFAULT_TIMEOUT_CONFIG.read = 3600


def dag_policy(dag):
    if "example_dags" in dag.fileloc:  # on a busy machine, they take longer than some allow themselves
        dag.dagrun_timeout = None
