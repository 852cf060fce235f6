"""Short steps, which gain most from warm pods: `fastpod demo --dag quick_steps --set fastpod.warm_pods=2`."""

import socket

from airflow.sdk import dag, task


@dag(schedule=None, tags=["fastpod"])
def quick_steps():
    @task
    def extract():
        print(f"Running in {socket.gethostname()}")  # a warm pod's name starts with airflow-warm-
        return [3, 4]

    # This one needs a secret that may just have been rotated, and a warm pod would have read it earlier.
    @task(executor_config={"fastpod": {"warm": False}})
    def load(rows):
        if socket.gethostname().startswith("airflow-warm-"):
            raise ValueError("A task that asks for a cold start must get one")
        print(f"Loaded {len(rows)} rows")

    load(extract())


quick_steps()
