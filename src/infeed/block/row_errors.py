"""The errors that error rows carry."""

from collections.abc import Mapping

from infeed.block.arrays import Indices
from infeed.block.origins import describe


class RowError:
    """Why a row failed. The row keeps its place, and the error is raised when it is delivered.

    A `marks_lost_rows` error stands for rows that are missing, such as the rest of a damaged file, so operators
    that select rows pass it on even when they do not select it. `internal` marks infeed's own messages,
    which get the row's origin in their text; a user's exception gets a note.
    """

    __slots__ = ("error", "internal", "located", "marks_lost_rows", "stage")

    def __init__(
        self, error: Exception, stage: str = "", *, marks_lost_rows: bool = False, internal: bool = False
    ) -> None:
        if isinstance(error, StopIteration):
            # Raised as itself, it would end the user's loop without a word.
            cause, error = error, RuntimeError("the function raised StopIteration")
            error.__cause__ = cause
        self.error, self.stage, self.marks_lost_rows, self.internal = error, stage, marks_lost_rows, internal
        self.located = False

    def locate(self, origin: Indices | None, labels: Mapping[int, str]) -> "RowError":
        """Add the stage and the row's origin to the error, once."""
        if not self.located:
            self.located = True
            place = f"in {self.stage}" + ("" if origin is None else f", at {describe(origin, labels)}")
            if self.internal:
                self.error.args = (f"{self.error} ({place})",)
            else:
                self.note(f"raised {place}")
        return self

    def note(self, text: str) -> None:
        """Works on a frozen exception too, and keeps only the latest notes on one that is raised many times."""
        notes = [*getattr(self.error, "__notes__", ())[-7:], f"infeed: {text}"]
        object.__setattr__(self.error, "__notes__", notes)

    @property
    def transient(self) -> bool:
        """Whether another attempt, or another worker, might not meet this fault."""
        if isinstance(self.error, FileNotFoundError | IsADirectoryError | PermissionError):
            return False
        if isinstance(self.error, ConnectionError | TimeoutError | MemoryError):
            return True
        # Decoders raise OSError for bad data too, but without an errno.
        return isinstance(self.error, OSError) and self.error.errno is not None

    def release(self) -> Exception:
        """Give the error up to be raised: its traceback will hold the iterator, which must stay collectable."""
        error, self.error = self.error, RuntimeError(f"a row failed in {self.stage}")
        return error
