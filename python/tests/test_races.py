"""The race checker, on the library's calls from Python."""

import numpy
import pytest

import warpwire

CHECKED = {"device": "cpu", "settings": {"WARPWIRE_CHECK": "1"}}


def overwrite(comm, waits):
    """Rank 0 puts into rank 1's window, which rank 1 then sums."""
    inbox, rma, collectives = comm.window("inbox", 4, "float32"), comm.rma(), comm.collectives()
    total = numpy.zeros(4, "float32")
    if comm.rank == 0:
        rma.put(1, inbox, numpy.ones(4, "float32"), signal=0)
    elif waits:
        rma.wait_signal([0], 0)
    collectives.all_reduce(total, inbox, "sum")
    return total.tolist()


def test_a_right_program_gets_its_result():
    assert warpwire.run_threads(2, lambda comm: overwrite(comm, True), **CHECKED) == [[1] * 4] * 2


def test_a_missing_wait_is_reported():
    with pytest.raises(
        warpwire.KernelError, match=r'has found a race on .* of window "inbox" on rank 1'
    ):
        warpwire.run_threads(2, lambda comm: overwrite(comm, False), **CHECKED)
