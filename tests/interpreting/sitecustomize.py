"""On the path of a run, this gives its ranks the quicker interpreter."""

import sys

if {"orchestrator.launch.agent", "orchestrator.launch.worker"} & set(sys.orig_argv):
    from tests.interpreting import quicken

    quicken()
