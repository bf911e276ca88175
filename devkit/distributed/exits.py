"""Ending the whole job when one rank dies of an exception."""

import sys


def fatal_exception() -> BaseException | None:
    """Return the exception that is ending the program, if one is. Call it at exit."""
    traceback = getattr(sys, "last_traceback", None)
    # A prompt and pytest also leave exceptions here, which they have survived.
    if traceback is None or traceback.tb_frame.f_back or hasattr(sys, "ps1"):
        return None
    return sys.last_value


def abort_mpi(error: BaseException) -> None:
    """Make mpi4py end with MPI_Abort, as its usual MPI_Finalize waits for all the other ranks."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        from mpi4py.run import set_abort_status

        set_abort_status(error)
