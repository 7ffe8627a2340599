"""Using one GPU leaves no context on another. CuPy is a stand-in here, as this needs two GPUs."""

from unittest.mock import MagicMock

import pytest

from kvbus.consumer.cuda.gpu import Gpu


@pytest.mark.parametrize("before", [0, 0xC0DE], ids=["no context", "the caller's context"])
def test_only_the_indexs_gpu_is_ever_selected(before):
    cupy = MagicMock()
    cupy.cuda.driver.ctxGetCurrent.return_value = before
    with Gpu(cupy, 1).current():
        pass
    assert {call.args for call in cupy.cuda.runtime.setDevice.call_args_list} == {(1,)}
    cupy.cuda.Device.assert_not_called()
    cupy.cuda.driver.ctxSetCurrent.assert_called_with(before)
