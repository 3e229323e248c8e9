import os

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
# The tests run in two processes, which threaded linear algebra would only slow down.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
