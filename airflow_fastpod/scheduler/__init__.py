"""The part of the executor that runs inside the scheduler process."""
