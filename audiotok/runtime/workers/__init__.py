"""Run stages in worker processes, with one process for each CPU core and one for each GPU.

`base.py` defines the interface. `pool.py` implements it on this machine, and `dask_cluster.py` on a Dask cluster.
"""
