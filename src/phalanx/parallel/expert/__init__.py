"""Expert parallelism: each rank keeps some of every layer's experts, and the tokens travel to them by all-to-all.

`plan.py` finds and splits the layers, `layers.py` wraps them, `exchange.py` moves the tokens, and `grouped.py` runs a
rank's own experts.
"""

from phalanx.parallel.expert.exchange import Progress
from phalanx.parallel.expert.layers import ExpertParallelModel
from phalanx.parallel.expert.plan import ExpertPlan, plan_experts

__all__ = ["ExpertParallelModel", "ExpertPlan", "Progress", "plan_experts"]
