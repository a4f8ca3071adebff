"""Exports a pipeline's stage modules, or a whole model, as the job that `dovetail plan` reads.

_job.py checks the arguments and runs a _stage.py for each module. A stage is traced by _trace.py,
cut into a forward and a backward by _graphs.py, sharded by _shard.py and saved by _writer.py.
A trace that will be run also needs _draws.py, and _alike.py knows when one serves another module.

_decoder.py makes the stages of a whole model. _model.py finds its layers, _survey.py learns what
passes between them, and _parts.py traces each kind. _balance.py has the library choose the stages'
boundaries, and _join.py copies the parts into each stage's graphs.
"""
