"""The options that `enable()` was given."""

from typing import Literal, NamedTuple

Communication = Literal["allow", "warn", "raise"]


class Settings(NamedTuple):
    communication: Communication = "allow"
    keep_sharded: bool = False
    plain_tensors: bool = False
    domain_parallel: bool = False


class _State:
    current: Settings | None = None  # None while disabled
    # Stands for a time in which every write is seen. disable() ends one, and so does a CUDA graph.
    period: object = None

    @property
    def token(self) -> str:
        """Compiled graphs are guarded on this, and cached under it."""
        return repr(self.current)


state = _State()
_DEFAULT = Settings()


def settings() -> Settings:
    return state.current or _DEFAULT
