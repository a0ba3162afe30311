"""Runs the kernels for ARM in QEMU's emulator, on this process's own memory. It needs `pip install unicorn`."""

import ctypes

import pytest
import torch
from quantization.test_cpu_kernels import PLANAR, check_products, check_rows, ggml_matrix, planar_matrix

from headrace.quantization.ggml import FORMATS
from headrace.quantization.kernels import cpu
from headrace.quantization.kernels.cpu import compiler

unicorn = pytest.importorskip("unicorn")
registers = pytest.importorskip("unicorn.arm64_const")
ARM = compiler.Target("aarch64-unknown-linux-gnu", "generic", "+neon", 32)


def write_serial_for(code, target):
    with code.function("main", 5) as (begin, end, _, work, context):
        work.call(begin, end, context)


def emulated(write, target, *args):
    def run(arguments):
        machine, stack = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM), torch.empty(1 << 16)

        def share_page(machine, access, address, size, *_):
            mapped = {start for start, _, _ in machine.mem_regions()}
            for page in {address & -4096, address + size - 1 & -4096} - mapped:
                machine.mem_map_ptr(page, 4096, unicorn.UC_PROT_ALL, page)
            return True

        machine.hook_add(unicorn.UC_HOOK_MEM_UNMAPPED, share_page)
        machine.reg_write(registers.UC_ARM64_REG_X0, ctypes.cast(arguments, ctypes.c_void_p).value)
        machine.reg_write(registers.UC_ARM64_REG_SP, stack[-16:].data_ptr())
        machine.reg_write(registers.UC_ARM64_REG_LR, stack.data_ptr())
        machine.emu_start(compiler.kernel(write, target, *args), stack.data_ptr())
        return machine.reg_read(registers.UC_ARM64_REG_X0)

    return run


@pytest.fixture(autouse=True)
def on_arm(monkeypatch):
    compiler.host()
    monkeypatch.setattr(compiler, "host", lambda: ARM)
    monkeypatch.setattr(compiler, "parallel_for", lambda: compiler.kernel(write_serial_for, ARM))
    monkeypatch.setattr(cpu, "_job", emulated)
    torch.manual_seed(0)


@pytest.mark.parametrize("name", [*FORMATS, *PLANAR])
def test_neon_decodes_exactly_and_multiplies(name):
    case = planar_matrix(name) if name in PLANAR else ggml_matrix(name, 100)
    check_rows(*case if name in PLANAR else ggml_matrix(name, 20, finite=False))
    check_products(*case, torch.bfloat16, [5])
    check_products(*case, torch.float32, [2, 21] if name == "Q4_K" else [2])
