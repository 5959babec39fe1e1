from pathlib import Path


def demo(*, out: str | None = None) -> None:
    """Make a mediocre log, train AEM and EDT on it, compare their returns with the log's, and write a report.

    Args:
        out: A folder to keep the two runs and the report in. Without it, only stitchrl-demo.html is written.
    """
    from stitchrl.demo import ENV, demo

    page = Path(out, "report.html") if out else Path("stitchrl-demo.html")
    results = demo(out, page)
    print(f"\nMean return on {ENV} (minus the steps to the goal; higher is better)")
    print(f"  The log  {results['aem'].logged_return:7.1f}")
    for algo, result in results.items():
        low, high = result.interval or (result.mean_return, result.mean_return)
        print(f"  {algo.upper():<7}  {result.mean_return:7.1f}  (95% interval {low:.1f} to {high:.1f})")
    print(f"\nThe report is in {page}")
