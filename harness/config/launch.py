"""Which rank this process is, as whoever started it says: torchrun, our own launcher, or srun."""

import os
from dataclasses import dataclass

FIRST_PORT, PORT_COUNT = 15_000, 15_000  # below those that the kernel hands out


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    address: str = ""
    port: int = 0


def current_launch() -> Launch | None:
    """None if nobody started this process as a rank."""
    environment = os.environ
    if "RANK" in environment and "WORLD_SIZE" in environment:
        return Launch(
            rank=int(environment["RANK"]),
            size=int(environment["WORLD_SIZE"]),
            local_rank=int(environment.get("LOCAL_RANK", 0)),
            local_size=int(environment.get("LOCAL_WORLD_SIZE", 1)),
            address=environment.get("MASTER_ADDR", "127.0.0.1"),
            port=int(environment.get("MASTER_PORT", 29500)),
        )
    # A batch script has SLURM_PROCID too, and `srun --pty` runs one shell however many tasks it has.
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in environment:
        return _slurm_step()
    return None


def _slurm_step() -> Launch:
    from submitit.slurm.slurm import _parse_node_list

    environment = os.environ
    nodes = _parse_node_list(environment["SLURM_STEP_NODELIST"])
    size = int(environment["SLURM_STEP_NUM_TASKS"])
    # Jobs that share a node have ids close together, so their ports differ.
    offset = int(environment["SLURM_JOB_ID"]) + 4099 * int(environment["SLURM_STEP_ID"])
    return Launch(
        rank=int(environment["SLURM_PROCID"]),
        size=size,
        local_rank=int(environment["SLURM_LOCALID"]),
        local_size=-(-size // len(nodes)),
        address=environment.get("MASTER_ADDR", nodes[0]),
        port=int(environment.get("MASTER_PORT", FIRST_PORT + offset % PORT_COUNT)),
    )
