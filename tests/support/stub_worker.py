"""An `airflow` package whose worker command runs its workload as Python code, and which imports in no time."""

_FILES = {
    "__init__.py": "__version__ = '3.3.2'",
    "sdk/execution_time/supervisor.py": "class ActivitySubprocess:\n    def wait(self): return self.code",
    "sdk/execution_time/execute_workload.py": "import os, signal, subprocess, sys, time\nexec(sys.argv[2])",
}


def write_stub_worker(folder):
    for name, text in _FILES.items():
        path = folder / "airflow" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
