"""The options that `enable()` was given."""

from typing import Literal, NamedTuple

Communication = Literal["allow", "warn", "raise"]


class Settings(NamedTuple):
    communication: Communication = "allow"
    keep_sharded: bool = False
    plain_tensors: bool = False


class _State:
    current: Settings | None = None  # None while disabled
    # Counts the calls of disable(), after which writes went unseen.
    interruptions = 0

    @property
    def token(self) -> str:
        """Compiled graphs are guarded on this, and cached under it."""
        return repr(self.current)


state = _State()


def settings() -> Settings:
    return state.current or Settings()
