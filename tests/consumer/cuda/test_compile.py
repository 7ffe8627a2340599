"""The kernels through NVIDIA's own compiler, which needs no GPU."""

import ctypes
import re
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from scikit_build_core.build import build_wheel

from kvbus.consumer.cuda.device import KERNELS, OPTIONS, source


@pytest.fixture(scope="module")
def nvrtc():
    try:
        files = metadata.files("nvidia-cuda-nvrtc")
    except metadata.PackageNotFoundError:
        pytest.skip("NVIDIA's wheel nvidia-cuda-nvrtc is not installed")
    for name in ("libnvrtc-builtins.so", "libnvrtc.so"):
        library = ctypes.CDLL(str(next(file.locate() for file in files if file.name.startswith(name))))
    return library


def output(nvrtc, program, what):
    size = ctypes.c_size_t()
    assert nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size)) == 0
    data = ctypes.create_string_buffer(size.value)
    assert nvrtc[f"nvrtcGet{what}"](program, data) == 0
    return data.raw


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_every_kernel_compiles_to_machine_code_with_no_warning(nvrtc, architecture):
    program = ctypes.c_void_p()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source().encode(), b"kvbus.cu", 0, None, None) == 0
    from_cupy = ("--device-as-default-execution-space", "-ftz=true", f"-arch={architecture}")
    options = [option.encode() for option in OPTIONS + from_cupy]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    assert (status, output(nvrtc, program, "ProgramLog").strip(b"\0").decode()) == (0, "")
    assert sorted(re.findall(r"\.entry (\w+)", output(nvrtc, program, "PTX").decode())) == sorted(KERNELS)
    assert output(nvrtc, program, "CUBIN").startswith(b"\x7fELF")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def test_the_wheel_ships_every_file_of_the_program(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[3])
    with zipfile.ZipFile(tmp_path / build_wheel(str(tmp_path), {"wheel.cmake": "false"})) as wheel:
        shipped = {name for name in wheel.namelist() if name.endswith((".cu", ".hpp", ".cpp"))}
    assert shipped == {f"kvbus/{name}" for name in re.findall(r'#line 1 "(.+)"', source())}
