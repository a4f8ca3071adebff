"""Exports a pipeline's stage modules as the job that `dovetail plan` reads.

_job.py checks the arguments and runs a _stage.py for each module. A stage is traced by _trace.py,
cut into a forward and a backward by _graphs.py, sharded by _shard.py and saved by _writer.py.
A trace that will be run also needs _draws.py.
"""
