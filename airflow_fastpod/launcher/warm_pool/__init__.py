"""Keeps idle pods in which Airflow is already imported, and gives them to tasks."""
