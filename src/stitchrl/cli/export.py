from stitchrl.cli.options import Assignments, keywords


def export(
    run: str,
    /,
    *,
    out: str,
    masks: bool | None = None,
    task: str | None = None,
    settings: Assignments = (),
) -> None:
    """Write a policy as one ONNX file, and check it against PyTorch.

    Args:
        run: A run's folder, or a policy file.
        out: The file to write.
        masks: Whether the graph takes action masks. By default, if the policy's log had them.
        task: The task to export, of a multi-task run.
        settings: An acting setting as KEY=VALUE, such as history=5. May be repeated.
    """
    from stitchrl.console import show
    from stitchrl.exporting.export import export

    show(export(run, out, masks=masks, task=task, **keywords(settings, export)))
