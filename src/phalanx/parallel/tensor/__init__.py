"""Tensor parallelism: splits layers across ranks, on plain local tensors with explicit collectives."""

from phalanx.parallel.tensor.collectives import copy_to_tp
from phalanx.parallel.tensor.layers import TensorParallelModel
from phalanx.parallel.tensor.plan import TensorPlan, plan_tensor
from phalanx.parallel.tensor.vocabulary import VocabParallelCrossEntropy, VocabShard

__all__ = ["TensorParallelModel", "TensorPlan", "VocabParallelCrossEntropy", "VocabShard", "copy_to_tp", "plan_tensor"]
