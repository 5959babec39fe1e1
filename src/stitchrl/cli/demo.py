def demo(*, out: str | None = None) -> None:
    """Make a mediocre log, train AEM and EDT on it, and compare their returns with the log's.

    Args:
        out: A folder to keep the two runs in.
    """
    from stitchrl.demo import ENV, demo

    results = demo(out)
    print(f"\nMean return on {ENV} (minus the steps to the goal; higher is better)")
    print(f"  The log  {results['aem'].logged_return:7.1f}")
    for algo, result in results.items():
        low, high = result.interval or (result.mean_return, result.mean_return)
        print(f"  {algo.upper():<7}  {result.mean_return:7.1f}  (95% interval {low:.1f} to {high:.1f})")
