"""The exceptions."""


class Error(RuntimeError):
    """Any failure of warpwire. The message names the cause.

    Where the system or the driver refused a call, on this rank or on the one that failed first,
    its number is in one of the attributes. Both are None otherwise.
    """

    #: From the operating system or libibverbs, as in the `errno` module.
    errno: int | None = None
    #: The CUDA driver's `CUresult`.
    cuda_error: int | None = None


class InvalidError(Error, ValueError):
    """An argument or a setting is wrong, or past a limit. It is like `ncclInvalidArgument`."""


class MismatchError(Error):
    """The ranks made different collective calls, or gave different arguments."""


class DeadlineError(Error):
    """A kernel's wait or a collective call passed its deadline. It is like `ncclTimeout`."""


class PeerFailedError(Error):
    """Another rank failed first. Its own error is the cause. It is like `ncclRemoteError`."""

    #: The rank that is gone, if `Rma.wait_any` has raised this.
    rank: int | None = None


class AbortedError(Error):
    """This rank aborted."""


class KernelError(Error):
    """A kernel panicked, diverged, used a bad index or raised a fault."""


class UnavailableError(Error):
    """This machine or this build lacks what was asked for."""


class SystemCallError(Error):
    """The operating system or the CUDA driver refused.

    It is like `ncclSystemError` or `ncclUnhandledCudaError`.
    """


def describe(error: BaseException) -> str:
    """The reason that peers are given."""
    return f"{type(error).__name__}: {error}".removesuffix(": ")
