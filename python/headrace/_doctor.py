"""`headrace doctor`: facts about the package and PyTorch, followed by the checks of the C++ doctor."""
import platform

from . import _native

DESCRIPTION = ("Tries each transport, pinned memory and the first GPU within this process, and says how to "
               "mend what fails. The exit status is 1 if no transport works.")


def say(subject: str, works: bool, words: str) -> None:
    # The columns are those of the native checks, which write to the same descriptor.
    print(f"{subject:<15}{'yes' if works else 'no':<6}{words}", flush=True)


def say_built(subject: str, built: bool, headers: str) -> None:
    say(subject, built, "it is in this build" if built else f"install {headers}, and build headrace again")


def say_torch() -> None:
    try:
        import torch
    except Exception as error:  # A broken installation may raise anything.
        say("torch", False, f"headrace.DataLoader needs it: {error}")
    else:
        say("torch", True, f"{torch.__version__}, " + (
            f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"))


def run() -> int:
    say("headrace", True, f"{_native.version}, on Python {platform.python_version()}")
    say_built("rdma build", _native.has_rdma, "libibverbs-dev and librdmacm-dev")
    say_built("fabric build", _native.has_fabric, "libfabric-dev")
    say_built("cuda build", _native.has_cuda, "the headers of CUDA 11.7 or later")
    say_torch()
    return 0 if _native.examine_host() else 1
