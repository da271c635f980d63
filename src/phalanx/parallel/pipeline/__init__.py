"""Pipeline parallelism for an unmodified model.

`partition` chooses the stages, `replay` runs one stage of the model's own `forward`, `schedule` orders the work, and
`runtime` runs a schedule across the ranks.
"""
