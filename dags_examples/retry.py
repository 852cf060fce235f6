"""A task that fails on its first try, and is retried in a new pod."""

from datetime import timedelta

from airflow.sdk import dag, task


@dag(schedule=None, tags=["fastpod"])
def retry():
    @task(retries=1, retry_delay=timedelta(seconds=1))
    def fails_once(ti=None):
        if ti.try_number == 1:
            raise RuntimeError("The first try fails on purpose")

    fails_once()


retry()
