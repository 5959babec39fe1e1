from pathlib import Path

from stitchrl.console import show


def demo(*, out: str | None = None) -> None:
    """Log a plant's operator, learn from the CSV, judge the policies from it alone, and then try them in the plant.

    Args:
        out: A folder to keep the CSV, the runs and the report in. Without it, only stitchrl-demo.html is written.
    """
    from stitchrl.demo import demo

    page = Path(out, "report.html") if out else Path("stitchrl-demo.html")
    returns = demo(out, page)
    show("\nThe true return for each day, in the plant itself (higher is better)")
    for name, value in returns.items():
        show(f"  {name:<14}{value:7.1f}")
    show(f"\nThe report is in {page}")
