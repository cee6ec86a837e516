"""The page's server. A race is a `Job` (jobs.py): a request, its events and its record.

gate.py lets a request in, service.py makes the job, job_queue.py hands it to the process in worker.py, which holds
the models, and history.py keeps it. A browser reads its events from routes.py.
"""
