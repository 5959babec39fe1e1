"""Writing a policy as ONNX."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from stitchrl.errors import StitchError, require
from stitchrl.exporting.check import Agreement, check
from stitchrl.exporting.graph import MEMORY, NEXT, Graph, action_outputs
from stitchrl.outputs import Output
from stitchrl.policy.policy import Policy, load_policy
from stitchrl.runs.logs import LogRecord
from stitchrl.spaces import ContinuousActions, DiscreteActions

if TYPE_CHECKING:
    import onnx_ir as ir

FORMAT_VERSION = 1  # of the inputs, outputs and metadata
OPSET = 20
LARGEST_FILE = 2**31  # bytes that Protocol Buffers can hold


def _has_our_metadata(path: Path) -> bool:
    import onnx

    keys = {entry.key for entry in onnx.load(path, load_external_data=False).metadata_props}
    return keys >= {"stitchrl", "action_kind"}


ONNX_FILE = Output("an exported policy", _has_our_metadata, (".onnx",))


@dataclass(frozen=True)
class Export:
    path: Path
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    agreement: Agreement  # with PyTorch

    def __str__(self) -> str:
        return (
            f"Wrote {self.path} ({self.path.stat().st_size / 1e3:,.0f} kB). {self.agreement}\n"
            f"Inputs   {', '.join(self.inputs)}\nOutputs  {', '.join(self.outputs)}"
        )


def export(
    policy: Policy | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    masks: bool | None = None,
    task: str | None = None,
    **settings: Any,
) -> Export:
    """Write one ONNX file that makes the policy's decisions, once it has been seen to agree with PyTorch.

    Args:
        policy: A policy, or a run's folder.
        out: The file to write.
        masks: Whether the graph takes action masks. By default, if the policy's log had them.
        task: The task to export, of a multi-task run.
        settings: Acting settings, as in `Policy.adjust`. They are fixed in the file.
    """
    for module in ("onnx", "onnxruntime", "onnxscript"):
        require(module, "onnx")
    if not isinstance(policy, Policy):
        run, policy = policy, load_policy(policy, task)
        if masks is None and (log := LogRecord.beside(run, task)):  # older policies do not say
            masks = log.masked
    masks = policy.origin.masked if masks is None else masks
    policy, path = policy.adjust(**settings).to("cpu"), ONNX_FILE.check(out)
    if masks and not isinstance(policy.task.actions, DiscreteActions):
        raise StitchError(
            f"Action masks are for discrete actions, and this policy's are {policy.task.actions.kind}."
        )
    if sum(weight.nbytes for weight in policy.weights().state_dict().values()) >= LARGEST_FILE:
        raise StitchError("This policy is over 2 GB, which one ONNX file cannot hold.")

    program = _trace(Graph(policy, bool(masks)))
    graph = program.model.graph
    _drop_unused_inputs(program.model)
    for place, space in enumerate(action_outputs(policy.task.actions).values()):
        if isinstance(space, DiscreteActions):
            _answer_with_labels(graph, place, space)
    program.model.metadata_props.update(_metadata(policy))
    for node in graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    with ONNX_FILE.writing(path) as partial:
        partial.write_bytes(program.model_proto.SerializeToString())
        agreement = check(policy, partial)
    inputs, outputs = (tuple(str(value.name) for value in side) for side in (graph.inputs, graph.outputs))
    return Export(path, inputs, outputs, agreement)


def _trace(decision: Graph) -> torch.onnx.ONNXProgram:
    inputs = decision.blank_inputs(batch=3)  # sizes 0 and 1 would be taken as fixed
    batch = torch.export.Dim("batch")
    with torch.no_grad(), _hushed():
        try:
            program = torch.onnx.export(
                decision,
                kwargs={"inputs": inputs},
                input_names=list(inputs),
                output_names=list(decision.decide(inputs)),
                dynamic_shapes={"inputs": {name: {0: batch} for name in inputs}},
                opset_version=OPSET,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise StitchError(
                f"The actor {decision.actor.kind!r} cannot be written as ONNX: {cause}"
            ) from error
    assert program is not None
    if any(value.shape and value.shape.is_static(0) for value in program.model.graph.inputs):
        raise StitchError(
            f"The actor {decision.actor.kind!r} fixes the batch's size when traced. Where it takes len(x), "
            "use x.shape[0]."
        )
    return program


@contextmanager
def _hushed() -> Iterator[None]:
    """The exporter remarks on its own internals, and on packages that no policy needs."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _drop_unused_inputs(model: ir.Model) -> None:
    """A policy without memory or noise then takes observations alone."""
    from onnx_ir.passes.common import RemoveUnusedNodesPass

    graph = model.graph
    for node in graph:  # the tracer takes the batch's size from whichever input it likes
        if node.op_type == "Shape" and node.inputs[0] in graph.inputs and node.attributes.get_int("end") == 1:
            node.replace_input_with(0, graph.inputs[0])
    needed = _sources([value for value in graph.outputs if not str(value.name).startswith(NEXT)])
    carried = {str(value.name).removeprefix(NEXT): value for value in graph.outputs}
    while (
        wider := needed | _sources([carried[name] for name in needed if name.startswith(MEMORY)])
    ) != needed:
        needed = wider
    for value in list(graph.inputs):
        if value.name not in needed:
            graph.inputs.remove(value)
            if str(value.name).startswith(MEMORY):
                graph.outputs.remove(carried[str(value.name)])
    RemoveUnusedNodesPass()(model)


def _sources(values: list[ir.Value]) -> set[str]:
    """The names of the graph's inputs that `values` are computed from."""
    reached, frontier = set(values), list(values)
    while frontier:
        node = frontier.pop().producer()
        fresh = {value for value in (node.inputs if node else ()) if value is not None} - reached
        reached |= fresh
        frontier += fresh
    return {str(value.name) for value in reached if value.is_graph_input()}


def _answer_with_labels(graph: ir.Graph, place: int, actions: DiscreteActions) -> None:
    """The graph looks the labels up itself, because PyTorch has no tensors of text."""
    import onnx_ir as ir

    labels = np.asarray(actions.labels)
    table = (
        ir.StringTensor(np.char.encode(labels, "utf-8")) if labels.dtype.kind == "U" else ir.tensor(labels)
    )
    indices = graph.outputs[place]
    name, indices.name = indices.name, f"indices.{indices.name}"
    constant = ir.node("Constant", [], {"value": table})
    answer = ir.Value(name=name, type=ir.TensorType(table.dtype), shape=indices.shape)
    graph.extend([constant, ir.node("Gather", [constant.outputs[0], indices], outputs=[answer])])
    graph.outputs[place] = answer


def _metadata(policy: Policy) -> dict[str, str]:
    task, actions = policy.task, policy.task.actions
    facts: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "stitchrl": version("stitchrl"),
        "algo": policy.origin.algo,
        "steps": policy.origin.steps,
        "settings": _without_paths(policy.actor.config.model_dump(mode="json")),
        "observations": [] if task.has_images else task.observations.names,
        "action_kind": actions.kind,
        "task": task.model_dump(mode="json"),
    }
    if environment := facts["task"]["environment"]:
        environment["kwargs"] = _without_paths(environment["kwargs"])
    if actions.kind == "mixed":
        facts["parts"] = {part.name: _action_facts(part.space) for part in actions.parts}
    else:
        facts |= _action_facts(actions)
    return {name: json.dumps(fact) for name, fact in facts.items()}


def _action_facts(space: ContinuousActions | DiscreteActions) -> dict[str, Any]:
    if isinstance(space, DiscreteActions):
        return {"labels": space.labels}
    return {"actions": space.names, "action_low": space.low, "action_high": space.high}


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """A pretrained model's folder, or a simulator's file, would tell of the machine that trained the policy."""
    return {key: value for key, value in settings.items() if not {"/", "\\"} & set(repr(value))}
