"""Two tasks that give up their pod while they wait, and come back under the same key in a new one."""

from datetime import timedelta

from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger
from airflow.sdk import BaseOperator, Variable, dag, task


class DeferOnce(BaseOperator):
    def execute(self, context):
        self.defer(trigger=TimeDeltaTrigger(timedelta(seconds=1)), method_name="resume")

    def resume(self, context, event=None):
        return "resumed"


@dag(schedule=None, tags=["fastpod"])
def waiting():
    DeferOnce(task_id="deferred")

    @task.sensor(mode="reschedule", poke_interval=1, timeout=900)
    def rescheduled(run_id=None):
        poked_before = Variable.get("fastpod_example_poked", default=None) == run_id
        Variable.set("fastpod_example_poked", run_id)
        return poked_before

    rescheduled()


waiting()
