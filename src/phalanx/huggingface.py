"""Recognises Hugging Face objects without importing their libraries."""


def is_hugging_face(value: object, *class_names: str) -> bool:
    """Whether `value` is an instance of one of these classes of transformers or peft."""
    return any(
        cls.__name__ in class_names and cls.__module__.startswith(("transformers.", "peft."))
        for cls in type(value).__mro__
    )
