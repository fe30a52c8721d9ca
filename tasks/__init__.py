"""This package has one Prefect task for each step of the library. A task adds retries and a node in the run's graph.

Every argument and result of a task is plain data that can be pickled. A result is small: it points at tables in the
run's scratch folder. A task that needs the workers or the store's indexes finds them by the run's id.
"""
