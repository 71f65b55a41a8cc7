"""All-reduce + add + RMSNorm: across GPUs against the vendor's collective, or emulated on one GPU."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusewright import timing
from fusewright.compat.distributed import summed_over
from fusewright.compiler.backend import Backend
from fusewright.config import Config
from fusewright.dtypes import relative_error
from fusewright.errors import BenchmarkError
from fusewright.ops.all_reduce.communicator import comm_for
from fusewright.ops.all_reduce.launch import Peers, run_all_reduce, workspace_bytes
from fusewright.ops.all_reduce.op import connect
from fusewright.ops.all_reduce.peer import MOST_PROGRAMS, polls_per_second
from fusewright.ops.all_reduce.spec import AllReduceSpec
from fusewright.ops.row.launch import run_row
from fusewright.ops.row.spec import Norm, RowSpec
from fusewright.target import Target, detect_target
from fusewright.tools.bench.peers import PEER_OPTIONS

TOKEN_COUNTS = (1, 8, 32, 64, 128)
_BF16 = torch.bfloat16
_ROW = RowSpec(_BF16, Norm(1e-6, 0.0, _BF16, _BF16, _BF16))
_CALLS = 100  # in one CUDA graph, each on the residual of the one before
_PATIENCE = 5.0  # seconds

Step = Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]]  # (x, residual, weight) to (out, residual)


def _inputs(tokens: int, width: int, rank: int, device: torch.device) -> tuple[Tensor, ...]:
    def normal(seed: int, *sizes: int) -> Tensor:
        return torch.randn(sizes, generator=torch.Generator().manual_seed(seed)).to(device, _BF16)

    return normal(2 + rank, tokens, width), normal(0, tokens, width), normal(1, width)


def _chain(step: Step, x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    for _ in range(_CALLS):
        residual = step(x, residual, weight)[1]
    return residual


def _require_close(name: str, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    if not all(relative_error(got, wanted) <= 0.01 for got, wanted in zip(actual, expected, strict=False)):
        raise BenchmarkError(f"{name} differs from eager at {len(expected[0])} tokens")


def across_gpus(
    device: torch.device, width: int, token_counts: Sequence[int], peers: Sequence[str], config: Config
) -> Iterator[dict[str, Any]]:
    """Collective. Each time is that of the slowest rank."""
    world: Any = dist.group.WORLD
    name = world.group_name

    def block(x: Tensor, residual: Tensor, weight: Tensor) -> Sequence[Tensor]:
        return _ROW.reference(summed_over(name, x), residual, weight, None, None)

    @torch.no_grad()
    def microseconds(inputs: Sequence[Tensor], label: str, **how: Any) -> float:
        torch.compiler.reset()
        compiled = torch.compile(block, dynamic=False, fullgraph=True, **how)
        _require_close(label, compiled(*inputs), block(*inputs))
        seconds = torch.tensor(
            timing.seconds(timing.captured(partial(_chain, compiled, *inputs))), device=device
        )
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item() / _CALLS * 1e6

    with connect(world, config, device):
        for tokens in token_counts:
            inputs, backend = _inputs(tokens, width, world.rank(), device), Backend(config)
            ours = microseconds(inputs, "Fusewright", backend=backend)
            backend.report.require("all_reduce")
            stock = {
                peer: microseconds(inputs, f"Inductor ({peer})", options=PEER_OPTIONS[peer]) for peer in peers
            }
            spec = AllReduceSpec(_ROW, name, world.size(), max_bytes=config.allreduce_max_bytes)
            linked = comm_for(str(backend.report.sites[0].provider), spec, inputs[0]) is not None
            yield _row(tokens, min(stock.values()), ours) | {"inductor_us": stock, "peer_kernel": linked}


def _row(tokens: int, separate: float, fused: float) -> dict[str, Any]:
    return {"tokens": tokens, "separate_us": separate, "fusewright_us": fused, "speedup": separate / fused}


def emulated(
    device: torch.device, width: int, token_counts: Sequence[int], ranks: int
) -> Iterator[dict[str, Any]]:
    """Each rank is a stream. The fused kernel against itself without the norm, and then the row kernel."""
    target, spec = detect_target(device), AllReduceSpec(_ROW, "streams", ranks)
    # All must be resident at once. A core has the registers for two only where there are two shares to add.
    programs = min(target.cores * (1 + (ranks == 2)) // ranks, MOST_PROGRAMS)
    x, residual, weight = _inputs(1, width, 0, device)
    patience = int(_PATIENCE * polls_per_second(spec, (x, None, None, residual, weight, None, None), target))
    sides = _Sides(spec, target, patience)
    for tokens in token_counts:
        inputs = [_inputs(tokens, width, rank, device) for rank in range(ranks)]
        times = [_on_streams(step, inputs, programs) for step in (sides.separate, sides.fused)]
        yield _row(tokens, *times) | {"peer_kernel": True}


@dataclass(frozen=True)
class _Sides:
    spec: AllReduceSpec
    target: Target
    patience: int

    def fused(self, peers: Peers, x: Tensor, residual: Tensor, weight: Tensor) -> Sequence[Tensor]:
        operands = (x, None, None, residual, weight, None, None)
        return run_all_reduce(self.spec, self.target, peers, *operands, patience=self.patience)

    def separate(self, peers: Peers, x: Tensor, residual: Tensor, weight: Tensor) -> Sequence[Tensor]:
        bare = replace(self.spec, row=RowSpec(_BF16, plain=False), total=True)
        (total,) = run_all_reduce(bare, self.target, peers, x, *[None] * 6, patience=self.patience)
        return run_row(self.spec.row, self.target, total, residual, weight, None, None)


def _on_streams(
    step: Callable[..., Sequence[Tensor]], inputs: list[tuple[Tensor, ...]], programs: int
) -> float:
    device, ranks = inputs[0][0].device, len(inputs)
    memory = torch.zeros(ranks, workspace_bytes(programs), dtype=torch.uint8, device=device)
    idle, *peers = (
        Peers.at([own.data_ptr() for own in memory], rank, programs, device) for rank in (0, *range(ranks))
    )
    idle.disable()
    step(idle, *inputs[0])  # loading a kernel waits for the GPU, so it must not happen beside a waiting rank
    streams = [torch.cuda.Stream(device) for _ in range(ranks)]

    def side_by_side(works: Sequence[Callable[[], Any]]) -> list[Any]:
        main, results = torch.cuda.current_stream(device), []
        for stream, work in zip(streams, works, strict=True):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                results.append(work())
        for stream in streams:
            main.wait_stream(stream)
        return results

    steps = [partial(step, own) for own in peers]
    outputs: list[Sequence[Tensor]] = []

    def recorded(own: Step, operands: tuple[Tensor, ...]) -> None:
        outputs.append(own(*operands))

    side_by_side([timing.captured(partial(recorded, *pair)) for pair in zip(steps, inputs, strict=True)])
    total = torch.stack([operands[0] for operands in inputs]).sum(0)
    for got in outputs:
        _require_close("the peer kernel", got, _ROW.reference(total, inputs[0][1], inputs[0][2], None, None))
    chains = [
        timing.captured(partial(_chain, own, *operands)) for own, operands in zip(steps, inputs, strict=True)
    ]
    seconds = timing.seconds(partial(side_by_side, chains))
    if any(own.late.item() for own in peers):
        raise BenchmarkError(f"the GPU did not run {ranks} streams side by side")
    return seconds / _CALLS * 1e6
