"""Run several functions in turn, each until it reaches a point at which they all meet."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import Any

from instep.base.adapters import jax_tracing, keras_state

_END = "the end of its function"


class _Abandoned(BaseException):
    """Unwinds a function whose fellows have failed. It is no Exception, so that `except Exception` lets it pass."""


class _Seat:
    """A function in a thread that runs only while the first function waits for it."""

    def __init__(self, function: Callable[[], Any], name: str) -> None:
        self.at: str | None = None
        self.offer: Any = None
        self.error: BaseException | None = None
        self.abandoned = False
        self._go, self._back = threading.Semaphore(0), threading.Semaphore(0)
        adopt_keras, adopt_jax = keras_state.capture_settings(), jax_tracing.capture_settings()

        def main() -> None:
            try:
                adopt_keras()
                with adopt_jax():
                    self.offer = function()
            except BaseException as error:
                self.error = error
            self.at = _END
            self._back.release()

        self._thread = threading.Thread(target=contextvars.copy_context().run, args=[main], name=name, daemon=True)

    def advance(self) -> None:
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._go.release()
        self._back.acquire()

    def wait(self, at: str, offer: Any) -> None:
        if not self.abandoned:
            self.at, self.offer = at, offer
            self._back.release()
            self._go.acquire()
        if self.abandoned:
            raise _Abandoned

    def close(self) -> None:
        self.abandoned = True
        if self._thread.ident is not None:
            self._go.release()
            self._thread.join()


class Turns:
    """The first function runs in the caller's thread and leads. One function therefore needs no thread at all."""

    def __init__(self, functions: Sequence[Callable[[], Any]], names: Sequence[str]) -> None:
        self._first, self._names = functions[0], names
        self._seats = [_Seat(function, name) for function, name in zip(functions[1:], names[1:], strict=True)]
        self._outcome: Any = None
        self._error: BaseException | None = None

    def run(self) -> list[Any]:
        """Each function's result. The first error of a function or a meeting is raised here."""
        try:
            result = self._first()
            if self._error is None:
                return [result, *self._bring_others_to(_END)]
        except _Abandoned:
            if self._error is None:
                raise
        finally:
            for seat in self._seats:
                seat.close()
        raise self._error

    def meet(self, index: int, at: str, offer: Any, resolve: Callable[[list[Any]], Any]) -> Any:
        """In function `index`: wait for the others, and return what the first one's `resolve` made of all offers."""
        if index:
            self._seats[index - 1].wait(at, offer)
            return self._outcome
        try:
            if self._error is None:
                self._outcome = resolve([offer, *self._bring_others_to(at)])
                return self._outcome
        except BaseException as error:
            self._error = error
        raise _Abandoned

    def _bring_others_to(self, at: str) -> list[Any]:
        for seat, name in zip(self._seats, self._names[1:], strict=True):
            seat.advance()
            if seat.error is not None:
                raise seat.error
            if seat.at != at:
                raise RuntimeError(
                    f"The replicas are out of step: {self._names[0]} is at {at}, and {name} is at {seat.at}. Every "
                    "replica must make the same merge_calls and collectives in the same order, even one without rows."
                )
        return [seat.offer for seat in self._seats]
