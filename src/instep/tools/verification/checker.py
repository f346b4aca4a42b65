"""The run on one device, which compares itself with the other.

It takes that run's batches, and before each step its variables. So rounding does not grow from step to step, and one
fault does not show again as others.
"""

from collections.abc import Mapping
from typing import Any

from instep.tools.verification import diagnosis
from instep.tools.verification.causes import Cause
from instep.tools.verification.gaps import Gap, Tolerances, norm, wide
from instep.tools.verification.journal import Journal, Settings
from instep.tools.verification.report import Difference
from instep.tools.verification.side import Batch, Census, Moment, Observation, Side, Values
from instep.tools.verification.variables import Key

import jax
import numpy as np

_TRAINING = "training"  # One difference stands for all in the losses, the gradients and the weights.
# After these, the program's constants are wrong for the batches that this run is given, so all else differs too.
_OTHER_SIZES = {Cause.SMALL_BATCHES, Cause.LARGE_PIECES, Cause.GROWING_BATCHES, Cause.SHORT_EPOCHS}
_ROUNDING = 1e-5
_RESCALING = (Cause.AVERAGED_PER_REPLICA, Cause.PER_REPLICA_DIVISOR, Cause.DIVIDED_TWICE, Cause.SCALED_BY_THE_REPLICAS)
_OTHER_ROWS = (
    "The runs read their rows in another order, or draw other ones. One device was given the replicas' batches."
)
_HALF = "The model computes in half precision, so only gaps of several percent count. In float32 the check is finer."


class Checker(Side):
    def __init__(self, journal: Journal, settings: Settings) -> None:
        super().__init__(journal, settings)
        self._tolerances = Tolerances.of(settings.tolerance, has_half_precision=False)
        self._theirs: Values = {}
        self._agreed: Values = {}  # what both runs last held
        self._read = 0  # the other run's records of its variables
        self._reported: set[Any] = set()
        self._of_arguments: list[tuple[str, str, Cause]] = []
        self._loss: Gap | None = None  # the latest, since another call may apply its gradients
        self._loss_cause: Cause | None = None
        self._loss_name = "the loss"
        self._largest = 0.0  # of the norms of the gradients
        self._is_matched = self._has_skipped = False
        self._of_loop: tuple[str, str, str] | None = None

    def serve(self, key: Any, where: str, batches: list[Batch], rows: Census, uneven: int | None) -> list[Batch]:
        theirs, their_rows = self.journal.get(key) or ([], rows)
        if not theirs or len(theirs[0]) != len(batches[0]):
            return batches
        self._note_compared("batches")
        faults = list(diagnosis.of_rows(their_rows, rows, self.settings.spread))
        if key[0] == "arguments":  # They may be anything else than a batch, which shows once the step is over.
            self._of_arguments = faults
            return theirs
        for quantity, gap, cause in faults:
            self._report(cause, where, quantity, gap, cause)
        if not faults and len(set(their_rows.readers)) > 1 and diagnosis.has_other_rows(their_rows, rows):
            gap = f"Many rows on {self.settings.spread} are none of those on one device"
            self._report(Cause.OTHER_ROWS, where, "the rows of the data", gap, Cause.OTHER_ROWS)
        elif not faults and sorted(rows.hashes[: rows.first]) != sorted(their_rows.hashes[: rows.first]):
            self.outcome.note(_OTHER_ROWS)
        return theirs

    def settle(self, step: Observation, values: Values, moment: Moment) -> Values:
        theirs, count = self.journal.get((step.key, moment)) or (None, 0)
        self._is_matched = count > self._read
        if theirs is None or not self._is_matched:
            return {}
        for self._read in range(self._read + 1, count + 1):  # noqa: B020
            self._theirs |= self.journal.get(self._read)
        step.pieces, is_over = theirs.pieces, moment == "end"
        gradients = self._compare_step(theirs, step) if is_over else {}
        shared = {key: self._theirs[key] for key, own in values.items() if _matches(self._theirs.get(key), own)}
        changed = {key: value for key, value in shared.items() if value.tobytes() != values[key].tobytes()}
        self._compare_variables(theirs, values, shared, gradients, f"{'' if is_over else 'the start of '}{theirs}")
        if is_over:
            self._compare_results(theirs, step)
        elif self._has_skipped:  # Nothing can make these agree again.
            self._reported.update(filter(self.variables.is_per_replica, changed))
        self._agreed, self._has_skipped = self._agreed | shared, False
        return {key: value for key, value in changed.items() if not self.variables.is_per_replica(key)}

    def has_trained(self, step: Observation, devices: int) -> None:
        self.outcome.devices = max(self.outcome.devices, devices)
        self.outcome.steps += self._is_matched

    def may_go_on(self, call: int, is_watched: bool) -> bool:
        if not is_watched:
            self._agreed, self._has_skipped = {}, True
        return bool(call != self.journal.get("last call"))

    def of_the_replicas(self, key: Any, own: Any) -> Any:
        return self.journal.get(key)

    def allow_half_precision(self) -> None:
        super().allow_half_precision()
        self._tolerances = Tolerances.of(self.settings.tolerance, has_half_precision=True)
        self.outcome.note(_HALF)

    def start_loop(self, key: Any, where: str, lengths: dict[str, Any]) -> None:
        for name, theirs in (self.of_the_replicas(key, lengths) or {}).items():
            if theirs and lengths[name] and theirs != lengths[name]:
                self._of_loop = where, name, f"{theirs} on {self.settings.spread} and {lengths[name]} on one device"

    def _compare_step(self, theirs: Observation, own: Observation) -> dict[Key, Gap]:
        """The losses and the gradients. Returns the latter."""
        faults, self._of_arguments = self._of_arguments, []
        for quantity, gap, cause in faults if theirs.losses and theirs.replicas > 1 else ():
            self._report(cause, str(theirs), quantity, gap, cause)
            if cause is Cause.DROPPED_ROWS:  # The runs train on other rows, since these cannot be swapped.
                self._reported.add(_TRAINING)
        if self._of_loop:  # By now, another batch size would have explained it.
            cause = Cause.OTHER_LENGTH if self._of_loop[1] == "epochs" else Cause.SHORT_EPOCHS
            self._report("a length", *self._of_loop, cause)
            self._reported.add(Cause.SHORT_EPOCHS)
        losses = [
            (Gap.between(total, mine[0]), total, mine)
            for (total, _), mine in zip(theirs.losses, own.losses, strict=False)
        ]
        if losses:
            self._note_compared("losses")
            index = max(range(len(losses)), key=lambda n: losses[n][0].exceeds(self._tolerances.loss))
            self._loss, total, mine = losses[index]
            self._loss_name = "the loss" + f" of value_and_grad's call {index + 1} of {len(losses)}" * (len(losses) > 1)
            is_apart = self._loss.exceeds(self._tolerances.loss)
            self._loss_cause = diagnosis.of_loss(theirs, total, mine, self._tolerances.loss) if is_apart else None
            if not np.isfinite(mine[0]):
                self.outcome.note(
                    "The loss is not finite, even on one device. What is NaN in both runs counts as equal."
                )
        everything: dict[Key, Gap] = {}
        for spread, alone in zip(theirs.gradients, own.gradients, strict=False):
            self._note_compared("gradients")
            gaps = {
                key: Gap.between(spread[key], value) for key, value in alone.items() if _matches(spread.get(key), value)
            }
            everything |= gaps
            # Near a minimum, a gradient is what is left of far larger terms, and their rounding stays.
            self._largest = max(self._largest, norm(Gap.joining(gaps).alone))
            floor = _ROUNDING * self._largest
            is_penalty = Gap.joining(gaps).size > floor / 10 and diagnosis.is_from_a_regulariser(gaps, self._agreed)
            if (worst := self._worst(gaps, floor)) or is_penalty:
                worst = worst or max(gaps, key=lambda key: gaps[key].size)
                kind = "optimizer's state" if worst in self.variables.plain_weights else "gradient"
                self._report_training(theirs, str(theirs), gaps, worst, kind)
        # A loss that is off by the number of replicas is right if the gradients make up for that.
        is_telling = self._loss_cause not in _RESCALING and not theirs.is_uneven and theirs.gradients
        if losses and is_telling and self._loss and self._loss.exceeds(self._tolerances.loss):
            gap = self._loss.describe(self.settings.spread)
            self._report(_TRAINING, str(theirs), self._loss_name, gap, self._loss_cause or Cause.ROWS_MEET)
        return everything

    def _compare_variables(
        self, theirs: Observation, values: Values, shared: Values, gradients: Mapping[Key, Gap], where: str
    ) -> None:
        """What the two runs have added to each since they last agreed."""
        updates, floors, noise = {}, {}, 0.0
        for key in shared.keys() - self.variables.derived:
            is_rate = key.stem.endswith("learning_rate")
            if is_rate and (gap := Gap.between(shared[key], values[key])).exceeds(self._tolerances.result, 0):
                self._report(_TRAINING, where, "the learning rate", gap.describe(self.settings.spread), Cause.SETTINGS)
            if is_rate or key not in self._agreed or (self.variables.is_per_replica(key) and key in self._reported):
                continue
            base = 0 if self.variables.is_per_replica(key) else wide(self._agreed[key])
            gap = Gap.between(wide(shared[key]) - base, wide(values[key]) - base)
            if (gradient := gradients.get(key)) is not None:
                # Adam makes a whole step out of a gradient that is only rounding.
                is_noise = np.abs(gradient.spread - gradient.alone) > self._tolerances.gradient * np.abs(gradient.alone)
                noise += norm((gap.spread - gap.alone)[is_noise])
                gap = Gap(np.where(is_noise, gap.alone, gap.spread), gap.alone)
            if gap.spread.any() or gap.alone.any():
                updates[key], floors[key] = gap, _rounding(values[key])
        weights = {key: gap for key, gap in updates.items() if self.variables.is_weight(key)}
        if weights:
            self._note_compared("weights")
        if worst := self._worst(weights, norm(np.array([floors[key] for key in weights]))):
            self._report_training(
                theirs, where, weights, worst, "update", Cause.SETTINGS if worst in gradients else None
            )
        for key in sorted(updates.keys() - weights.keys(), key=str):
            if updates[key].exceeds(self._tolerances.gradient, floors[key] + noise) and _TRAINING not in self._reported:
                cause = self._loss_cause or (Cause.MEAN_OF_UNEQUAL_PIECES if theirs.is_uneven else Cause.ASSIGNED)
                gap_text = updates[key].describe(self.settings.spread)
                self._report(key, where, f"the change in {self.variables.path_of(key)}", gap_text, cause)

    def _compare_results(self, theirs: Observation, own: Observation) -> None:
        # A result with a part for each replica, as from local_results, has nothing to set beside it.
        is_alike = {key for key in theirs.results if not key[0]} == {key for key in own.results if not key[0]}
        for (number, name), value in own.results.items():
            before = theirs.earlier.get((number, name)), own.earlier.get((number, name))
            if not (is_alike or number) or (before[1] is not None and self._have_drifted(*before)):
                continue
            if _matches(spread := theirs.results.get((number, name)), value) and _TRAINING not in self._reported:
                self._note_compared("metrics" if "metric" in name else "results")
                tolerance = self._tolerances.gradient if value.size > 1 else self._tolerances.result
                if (gap := Gap.between(spread, value)).exceeds(tolerance):
                    key = (number, name) if number else (name, own.name, own.line)
                    cause = diagnosis.of_result(theirs, gap, tolerance)
                    self._report(key, str(theirs), name, gap.describe(self.settings.spread), cause)

    def _have_drifted(self, theirs: Any, own: Any) -> bool:
        return not _matches(theirs, own) or Gap.between(theirs, own).exceeds(self._tolerances.result / 10)

    def _worst(self, gaps: Mapping[Key, Gap], floor: float) -> Key | None:
        """The variable with the largest gap, if they differ as a whole or one of them by far."""
        whole, tolerance = Gap.joining(gaps), self._tolerances.gradient
        own_floor = floor + tolerance * norm(whole.alone) / 10
        apart = (
            gaps if whole.exceeds(tolerance, floor) else [k for k in gaps if gaps[k].exceeds(10 * tolerance, own_floor)]
        )
        return max(apart, key=lambda key: gaps[key].size, default=None)

    def _report_training(
        self,
        theirs: Observation,
        where: str,
        gaps: Mapping[Key, Gap],
        worst: Key,
        kind: str,
        cause: Cause | None = None,
    ) -> None:
        if cause is None:
            cause = self._loss_cause or diagnosis.of_gradients(theirs, gaps, self._agreed, self._loss, self._tolerances)
        spread, quantity = self.settings.spread, f"the {kind} of {self.variables.path_of(worst)}"
        gap = gaps[worst].describe(spread)
        if cause is not Cause.SETTINGS and self._loss and self._loss.exceeds(self._tolerances.loss):
            quantity, gap = self._loss_name, f"{self._loss.describe(spread)}. {quantity.capitalize()} has {gap}"
        self._report(_TRAINING, where, quantity, gap, cause)

    def _report(self, key: Any, where: str, quantity: str, gap: str, cause: Cause) -> None:
        has_other_size = self._reported & _OTHER_SIZES
        if key not in self._reported and (isinstance(key, Cause) or not has_other_size):
            is_rescaled = cause in (Cause.MEAN_OF_SHARES, Cause.SUM_OF_MEANS)
            (self.outcome.rescaled if is_rescaled else self.outcome.differences).append(
                Difference(where, quantity, f"{gap}.", *cause.value)
            )
        self._reported.add(key)

    def _note_compared(self, kind: str) -> None:
        if kind not in self.outcome.compared:
            self.outcome.compared.append(kind)


def _matches(theirs: np.ndarray | None, own: np.ndarray) -> bool:
    return theirs is not None and theirs.shape == own.shape


def _rounding(value: np.ndarray) -> float:
    """How far two values may be apart after the same small addition."""
    is_float = jax.numpy.issubdtype(value.dtype, jax.numpy.floating)
    return 4 * float(jax.numpy.finfo(value.dtype).eps) * norm(np.nan_to_num(wide(value))) if is_float else 0.0
