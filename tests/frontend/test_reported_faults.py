import pytest
from frontend.checking import check, copies
from frontend.reported_faults import CASES


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("case", CASES)
def test_reported_fault(case, dynamic, device):
    function, inputs = CASES[case]()
    assert check(function, *copies(inputs, device), dynamic=dynamic).kernels
