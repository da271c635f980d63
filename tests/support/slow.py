"""Tests that `make test` leaves to `make test-slow`, besides those that have the `slow` marker in their own file."""

from pathlib import Path

TESTS = Path(__file__).parents[1]

# Each is a file, a test function or one case of it, as pytest names them below tests/.
SLOW = {
    # Launchers, whose processes each import torch anew.
    "cli/test_launcher.py",
    "cli/test_open_files.py",
    "cli/test_stopping_a_job.py",
    "cli/test_train_command.py",
    "cli/test_two_nodes.py",
    "doctor/test_crash_hooks.py",
    "engine/test_example.py",
    "failures/test_launchers.py",
    "failures/test_leaving.py",
    "finetune/test_gpt2_example.py",
    "finetune/test_soak.py",
    "ps/test_ps_launchers.py",
    # Watchdogs, timeouts and grace periods.
    "failures/test_live_faults.py",
    "failures/test_scripts.py",
    "failures/test_watchdog.py",
    "finetune/test_faults.py",
    "ps/test_ps_failures.py",
    "report/test_loggers.py",
    # The browser.
    "report/test_report.py",
    # The costliest training runs, of features that keep other tests in `make test`.
    "engine/test_parity.py::test_every_stage_equals_one_process[bert-3-strict]",
    "engine/test_parity.py::test_every_stage_equals_one_process[bert-4-torch]",
    "engine/test_parity.py::test_every_stage_equals_one_process[gpt2-4-strict]",
    "engine/test_parity.py::test_every_stage_equals_one_process[llama-3-torch]",
    "engine/test_traffic.py::test_one_long_pass_leaves_no_long_schedule_or_large_pool_behind",
    "engine/test_weighting.py::test_ranks_pass_ready_made_micro_batches_of_any_shape_or_none",
    "fusion/test_fused_layouts.py::test_sharded_weights_with_offloaded_or_recomputed_activations[adapted]",
    "fusion/test_fused_layouts.py::test_sharded_weights_with_offloaded_or_recomputed_activations[decomposed]",
    "fusion/test_fused_layouts.py::test_sharded_weights_with_offloaded_or_recomputed_activations[reentrant]",
    "fusion/test_no_dense_mask.py::test_compiled_blocks_keep_our_attention_in_one_graph_for_any_documents",
    "pipeline/test_pipeline_models.py::test_families_train_and_predict_on_three_ranks",
    "pipeline/test_three_stages.py",
    "planner/test_plan_estimates.py::test_model_state_and_buffers_are_what_the_engine_allocates",
    "planner/test_planned_jobs.py::test_every_listed_layout_trains_to_the_same_losses",
    "ps/test_ps_training.py::test_the_incidents_job_learns_and_without_dropout_equals_one_process",
    "tensor/test_tensor_layouts.py::test_three_dimensions_on_eight_ranks",
}


def is_slow(item):
    file = item.nodeid.partition("::")[0].removeprefix("tests/")
    return not SLOW.isdisjoint({file, f"{file}::{item.originalname}", f"{file}::{item.name}"})
