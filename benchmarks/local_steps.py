"""Set `sync_every` against synchronous training on the same tokens, on two hosts. It needs root and iproute2."""

import tempfile
from pathlib import Path

import click
from fleet import hosts

SCRIPT = Path(__file__).resolve().parent / "contenders" / "over_a_slow_link.py"
LIMIT_SECONDS = 3600


def train(every: int, steps: int) -> tuple[float, int]:
    """The held-out loss, and all bytes between the hosts."""
    with (
        tempfile.TemporaryDirectory() as folder,
        hosts(2, is_pinned=True) as fleet,
        fleet.job(folder, [], [SCRIPT, every, steps]) as job,
    ):
        job.start(0, 1)
        job.wait_until((job.folder / "result").exists, LIMIT_SECONDS)
        return job.finish(), fleet.sent_bytes()


@click.command()
@click.option("--every", type=click.IntRange(1), default=50, show_default=True)
@click.option("--steps", type=click.IntRange(100), default=2000, show_default=True)
def main(every: int, steps: int) -> None:
    """See docs/performance.md."""
    (loss, traffic), (own_loss, own_traffic) = train(0, steps), train(every, steps)
    print(f"Synchronous: held-out loss {loss:.4f}, {traffic / 1e6:,.0f} MB")
    print(f"sync_every={every}: held-out loss {own_loss:.4f}, {own_traffic / 1e6:,.0f} MB")
    print(f"Ratios: loss {own_loss / loss:.4f}, traffic {own_traffic / traffic:.2%}")


if __name__ == "__main__":
    main()
