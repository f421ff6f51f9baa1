"""Settings that apply to a whole pipeline."""

import enum
from typing import Any, ClassVar, Self

AUTOTUNE = -1


class AutoShardPolicy(enum.IntEnum):
    """How `distribute` divides a dataset among workers."""

    OFF = -1
    AUTO = 0
    FILE = 1
    DATA = 2


class _Fields:
    """Typed fields that remember whether they were set, so that a merge can tell."""

    _defaults: ClassVar[dict[str, Any]]
    _types: ClassVar[dict[str, tuple[type, ...]]]
    _aliases: ClassVar[dict[str, str]] = {}
    _values: dict[str, Any]
    _frozen: bool

    def __init__(self, **fields: Any) -> None:
        vars(self).update(_values={}, _frozen=False)
        for name, value in fields.items():
            setattr(self, name, value)

    def _field(self, name: str) -> str:
        field = self._aliases.get(name, name)
        if field not in self._defaults:
            raise AttributeError(
                f"{type(self).__name__} has no option {name!r}; it has {', '.join(self._defaults)}"
            )
        return field

    def __getattr__(self, name: str) -> Any:
        field = self._field(name)
        return self._values.get(field, self._defaults[field])

    def __setattr__(self, name: str, value: Any) -> None:
        field = self._field(name)
        if self._frozen:
            raise ValueError("a dataset's options are read-only: pass new ones to with_options()")
        allowed = self._types[field]
        if type(value) not in allowed and not (value is None and self._defaults[field] is None):
            raise TypeError(f"{name} must be {allowed[0].__name__}, not {value!r}")
        if type(value) is int and value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}")
        self._values[field] = value

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return all(getattr(self, name) == getattr(other, name) for name in self._defaults)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._values.items())
        return f"{type(self).__name__}({fields})"

    def merge(self, later: Self) -> Self:
        """Return new options in which the fields set in `later` replace these."""
        merged = type(self)()
        for name, value in [*self._values.items(), *later._values.items()]:
            if isinstance(value, _Fields):
                value = getattr(merged, name).merge(value)
            if value is not None:
                merged._values[name] = value
        return merged

    def freeze(self) -> Self:
        """Make these options read-only, and return them."""
        vars(self)["_frozen"] = True
        for value in self._values.values():
            if isinstance(value, _Fields):
                value.freeze()
        return self


class DistributeOptions(_Fields):
    """How a dataset is distributed.

    `auto_shard_policy` picks the sharding, and `auto_shard` is its boolean view. `num_devices` is set by
    `MultiDeviceIterator` on its own view of a dataset, and has no effect on the rows.
    """

    auto_shard_policy: AutoShardPolicy
    auto_shard: bool | None
    num_devices: int | None

    _defaults: ClassVar = {"auto_shard_policy": AutoShardPolicy.AUTO, "num_devices": None}
    _types: ClassVar = {"auto_shard_policy": (AutoShardPolicy,), "num_devices": (int,)}

    def __getattr__(self, name: str) -> Any:
        if name == "auto_shard":
            return self.auto_shard_policy is not AutoShardPolicy.OFF
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "auto_shard":
            if value is not None and not isinstance(value, bool):
                raise TypeError(f"auto_shard must be True, False or None, not {value!r}")
            name, value = "auto_shard_policy", AutoShardPolicy.OFF if value is False else AutoShardPolicy.AUTO
        super().__setattr__(name, value)


class Options(_Fields):
    """Options for `Dataset.with_options`.

    `deterministic=False` lets parallel stages deliver rows as they are ready. `cpu_budget` is the number
    of cores, and `ram_budget` the bytes of read-ahead, that one iterator may use.

    >>> options = Options(deterministic=False)
    >>> options.distribute.auto_shard_policy = AutoShardPolicy.DATA
    """

    deterministic: bool | None
    experimental_deterministic: bool | None
    distribute: DistributeOptions
    experimental_distribute: DistributeOptions
    cpu_budget: int | None
    ram_budget: int | None

    _defaults: ClassVar = {"deterministic": None, "distribute": ..., "cpu_budget": None, "ram_budget": None}
    _types: ClassVar = {
        "deterministic": (bool,),
        "distribute": (DistributeOptions,),
        "cpu_budget": (int,),
        "ram_budget": (int,),
    }
    _aliases: ClassVar = {
        "experimental_deterministic": "deterministic",
        "experimental_distribute": "distribute",
    }

    def __init__(self, **fields: Any) -> None:
        super().__init__(**{"distribute": DistributeOptions(), **fields})
