"""What a verification has found, and its text."""

import textwrap
from dataclasses import dataclass, field

from instep.base.checks import in_words


@dataclass(frozen=True)
class Difference:
    """One way in which the two runs differ.

    Attributes:
        step: Where it first shows, such as "step 2 (train_step, train.py:31)".
        quantity: What differs, such as "the loss".
        gap: Both values, or how far apart they are.
        cause: The likely mistake.
        repair: What to change.
    """

    step: str
    quantity: str
    gap: str
    cause: str
    repair: str


@dataclass(frozen=True)
class Report:
    """The outcome of `instep.verify`. `str` gives it as the command prints it.

    Attributes:
        spread: What one device was compared with, such as "2 replicas".
        steps: The training steps that were compared.
        compared: The kinds of quantity that were compared.
        differences: In the order in which they first show. It is empty if the runs agree.
        notes: What is expected to differ, and what was not checked.
    """

    spread: str
    steps: int
    compared: list[str] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        if self.differences:
            blocks = [f"DIFFERENT: the program does not train on {self.spread} as it does on one device."]
        else:
            agreed = f"SAME: one device and {self.spread} agree over {self.steps} training step(s)"
            blocks = [textwrap.fill(f"{agreed}, in {in_words(self.compared, 'and')}.", 120)]
        for own in self.differences:
            parts = {"Gap": own.gap, "Cause": own.cause, "Repair": own.repair}
            blocks.append("\n".join([f"At {own.step}: {own.quantity}", *map(_paragraph, parts, parts.values())]))
        return "\n\n".join(filter(None, [*blocks, "\n".join(_paragraph("Note", note) for note in self.notes)]))


class VerificationError(AssertionError):
    """The two runs of `instep.verify` differ. `report` has the differences."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def _paragraph(title: str, text: str) -> str:
    indents = {"initial_indent": f"  {title + ':':8}", "subsequent_indent": " " * 10}
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False, **indents)  # type: ignore[arg-type]
