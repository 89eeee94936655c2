"""SLURM's tasks as the run's ranks, and words for a job that does not fit the ``trainer`` settings."""

import os

from lightning import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

from fulgurite._compat.lightning import UncheckedSLURMEnvironment

from ...errors import UserError


class SlurmTasks(UncheckedSLURMEnvironment):
    """Lightning's, without its checks and its requeueing: ``check_tasks`` and ``requeue.py`` do those."""

    def __init__(self) -> None:
        super().__init__(auto_requeue=False)

    @staticmethod
    def detect() -> bool:
        """As in Lightning, torchrun comes first: it may run inside a job."""
        return SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()

    def global_rank(self) -> int:
        return int(os.environ.get("SLURM_PROCID", 0))  # salloc's shell has no rank

    def local_rank(self) -> int:
        return int(os.environ.get("SLURM_LOCALID", 0))

    def node_rank(self) -> int:
        return int(os.environ.get("SLURM_NODEID", 0))


def check_tasks(trainer: Trainer) -> None:
    """Refuse a job in which a device would idle, tasks would train apart, or a rank would never come."""
    if not SlurmTasks.detect():
        return
    tasks, devices, nodes = int(os.environ["SLURM_NTASKS"]), trainer.num_devices, trainer.num_nodes
    slurm_nodes = min(tasks, int(os.environ.get("SLURM_NNODES", nodes)))
    # The latter is spelt 4(x2) for four tasks on each of two nodes, and 5,3 for an uneven spread.
    is_even = tasks % slurm_nodes == 0 and "," not in os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    if not is_even:
        raise UserError(
            f"SLURM spread {tasks} tasks unevenly over {slurm_nodes} nodes, but each node needs as many.\n"
            "Submit with --ntasks-per-node in place of --ntasks."
        )
    if (tasks, slurm_nodes) != (devices * nodes, nodes):
        raise UserError(
            f"SLURM_NTASKS is {tasks} and SLURM_NNODES {slurm_nodes}, but trainer.devices gives {devices} "
            f"and trainer.num_nodes {nodes}. Each device needs one task.\n"
            f"Set trainer.devices={tasks // slurm_nodes} trainer.num_nodes={slurm_nodes}, "
            f"or submit with --nodes={nodes} --ntasks-per-node={devices} and start with srun.\n"
            "Each task must see all of its node's GPUs: ask with --gres=gpu:N, not --gpus-per-task."
        )
    is_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    if tasks > 1 and (is_batch_script or "SLURM_PROCID" not in os.environ):
        raise UserError(
            f"SLURM_NTASKS is {tasks}, but only this process was started, and it would wait for the others.\n"
            "Put srun before the command."
        )
