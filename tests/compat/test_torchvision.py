import ctypes
import sys

import pytest
import torch

from fulgurite._compat.torchvision import bundled_nvjpeg


@pytest.mark.skipif(torch.version.cuda is None or sys.platform != "linux", reason="needs a CUDA wheel")
def test_the_wheel_bundles_an_nvjpeg_for_torchs_cuda():
    (path,) = bundled_nvjpeg()
    library, major = ctypes.CDLL(str(path)), ctypes.c_int()
    assert library.nvjpegGetCudartProperty(0, ctypes.byref(major)) == 0
    assert major.value == int(torch.version.cuda.partition(".")[0]) and library.nvjpegDecodeBatched
