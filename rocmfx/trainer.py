"""Letting transformers' `Trainer` and accelerate take rocmfx by its name."""

_NAME = "ROCMFX"


def register_with_accelerate() -> None:
    """Make `torch_compile_backend="rocmfx"` and `dynamo_backend="rocmfx"` valid in this process.

    accelerate checks a backend's name against a closed list, to which this adds ours.
    """
    from accelerate.utils import DynamoBackend

    member = str.__new__(DynamoBackend, _NAME)
    member._name_ = member._value_ = _NAME
    for members in (DynamoBackend._member_map_, DynamoBackend._value2member_map_):
        members.setdefault(_NAME, member)
