"""Tensor parallelism: splits layers across ranks, on plain local tensors with explicit collectives."""

from phalanx.parallel.tensor.layers import TensorParallelModel
from phalanx.parallel.tensor.logits import VocabShard
from phalanx.parallel.tensor.plan import TensorPlan, plan_tensor

__all__ = ["TensorParallelModel", "TensorPlan", "VocabShard", "plan_tensor"]
