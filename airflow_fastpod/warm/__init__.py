"""Warm pods: worker pods that have imported Airflow before they are given a task."""
