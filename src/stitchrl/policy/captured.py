"""An actor's step as a CUDA graph."""

from torch import Tensor

from stitchrl.capture import Captured, CudaRecorder
from stitchrl.policy.actor import Actor, Memory, Step


class CapturedActor:
    """Acts as `actor` does, on the memory that it was made with and on steps that are shaped like `step`."""

    def __init__(self, actor: Actor, step: Step, memory: Memory, recorder: CudaRecorder) -> None:
        inputs = Step(*(None if part is None else part.clone() for part in step))  # type: ignore[arg-type]

        carried = dict(memory)

        def work() -> tuple[Tensor, Memory]:
            actions, following = actor.act(inputs, carried)
            for name, kept in carried.items():
                if following[name] is not kept:
                    kept.copy_(following[name])
            return actions, following | carried

        self._inputs, self._memory, self._work = inputs, memory, Captured(work, recorder)

    def fits(self, step: Step, memory: Memory) -> bool:
        return memory is self._memory and (step.allowed is None) == (self._inputs.allowed is None)

    def act(self, step: Step, memory: Memory) -> tuple[Tensor, Memory]:
        for kept, given in zip(self._inputs, step, strict=True):
            if kept is not None and given is not None:
                kept.copy_(given)
        actions, following = self._work()
        memory.update(following)
        return actions.clone(), memory
