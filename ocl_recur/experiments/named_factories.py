"""Modules and optimizers that a command names. Unlike functions, they can be stored in a run's checkpoint."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ocl_recur.core.validation import check_parameter

MODULE_NAMES = ("resnet18", "slim-resnet18", "small-cnn")  # the keys of `ARCHITECTURES`, which imports torch


@dataclass
class NamedModule:
    """A function that returns a built-in architecture."""

    name: str
    output_count: int

    def __call__(self) -> Any:
        from ocl_recur.networks.torch.architectures import ARCHITECTURES

        return ARCHITECTURES[self.name](self.output_count)


@dataclass
class NamedOptimizer:
    """A function of parameters that returns the `torch.optim` class `name`, in any letter case, with `options`."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)

    def __call__(self, parameters: Any) -> Any:
        from torch import optim

        classes = {
            name.lower(): value
            for name, value in vars(optim).items()
            if isinstance(value, type) and issubclass(value, optim.Optimizer) and value is not optim.Optimizer
        }
        check_parameter(
            "optimizer", self.name, self.name.lower() in classes, f"FILE.py:FUNCTION or one of {', '.join(classes)}"
        )
        try:
            return classes[self.name.lower()](parameters, **self.options)
        except TypeError as error:
            raise ValueError(f"optimizer_options are invalid for {self.name}: {error}") from None


NAMED_FACTORY_CLASSES: dict[str, type] = {"module": NamedModule, "optimizer": NamedOptimizer}


def describe_named_factories(model: Any) -> dict[str, dict[str, Any]]:
    """Return the fields of the named module and optimizer of `model`, by argument name."""
    return {
        key: asdict(getattr(model, key))
        for key, factory_class in NAMED_FACTORY_CLASSES.items()
        if isinstance(getattr(model, key), factory_class)
    }


def restore_named_factories(descriptions: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the factories for a result of `describe_named_factories`."""
    return {key: NAMED_FACTORY_CLASSES[key](**fields) for key, fields in descriptions.items()}
