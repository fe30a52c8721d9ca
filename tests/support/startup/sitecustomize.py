"""Make Python start and end sooner. conftest.py puts this folder on the path of every process that a test starts.

Importing Prefect or torch makes a million objects that stay alive. By default, Python searches them for cycles again
and again during the import, and once more at exit, which takes a third of a short command's time.
"""

import atexit
import gc

gc.set_threshold(50_000, 20, 20)
atexit.register(gc.freeze)
