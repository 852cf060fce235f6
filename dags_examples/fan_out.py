"""A mapped fan-out: one pod per number, with XComs passed in and out."""

from airflow.sdk import dag, task


@dag(schedule=None, tags=["fastpod"])
def fan_out():
    @task
    def numbers():
        return [1, 2, 3]

    @task
    def square(number):
        return number * number

    @task
    def check_total(squares):
        if (total := sum(squares)) != 14:
            raise ValueError(f"The squares add up to {total}, not 14")

    check_total(square.expand(number=numbers()))


fan_out()
