"""`phalanx train --check`: a job's first steps in its layout, against plain PyTorch in one process.

The engine is seen only through its steps' results and its whole weights, so nothing here knows a layout.
"""

from phalanx.finetune.check.runner import check_job

__all__ = ["check_job"]
