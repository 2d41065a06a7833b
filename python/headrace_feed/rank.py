from headrace import _native as native


def rank_from_environment() -> tuple[int, int]:
    """The rank and the world size, from torchrun, Open MPI, MVAPICH, MPICH or Slurm. With none, (0, 1).

    Raises Error for variables that make no sense, or that contradict each other.
    """
    return native.rank_from_environment()
