"""The kernels and the prototypes, held against NVIDIA's assembler and header."""

import ctypes
import re
import subprocess
from ctypes import c_uint32, c_uint64

import pytest

from nodetune.fleet.gpus.selftest import kernels
from nodetune.node.gpu.selftest import cuda, stress
from nodetune.node.gpu.selftest.pattern import WORD_MASK, Pattern
from nodetune.node.gpu.selftest.session import BLOCK_THREADS, Buffer
from tests.stand_ins import ptx
from tests.stand_ins.cuda import header, of_nvidia

# T4, A100, A10, L4, H100, B200, B300 and RTX PRO 6000.
TARGETS = [75, 80, 86, 89, 90, 100, 103, 120]
INTEGER, POINTER, REAL = 1, 5, 8  # as the C compiler classifies types


@pytest.mark.parametrize("target", TARGETS)
def test_the_kernels_assemble(target, tmp_path):
    (tmp_path / "kernels.ptx").write_text(kernels())
    ptxas = of_nvidia("nvidia-cuda-nvcc-cu12", "ptxas")
    command = [ptxas, f"--gpu-name=sm_{target}", "--warning-as-error", "--verbose", "kernels.ptx"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Compiling entry function") == kernels().count(".entry")


def compiles(statements, folder):
    source = "#include <cuda.h>\n" + "\n".join(statements)
    command = ["cc", "-fsyntax-only", "-I", header().parent, "-xc", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True, cwd=folder).stderr


def conditions(expression, kind):
    """Yield what must hold of a C expression for it to be passed as this ctypes type."""
    yield f"sizeof({expression}) == {ctypes.sizeof(kind)}"
    classified = f"__builtin_classify_type({expression})"
    if isinstance(kind._type_, type):
        yield f"{classified} == {POINTER}"
        yield from conditions(f"*{expression}", kind._type_)
    else:
        due = {"P": POINTER, "z": POINTER, "f": REAL}.get(kind._type_, INTEGER)
        yield f"{classified} == {due}"


def mismatches(prototypes, folder):
    declared = subprocess.check_output(["cc", "-E", "-P", header()], text=True)
    statements = []
    for name, kinds in prototypes.items():
        parameters = re.search(rf"\bCUresult\s+{name}\s*\((.*?)\);", declared, re.DOTALL)[1]
        held = [
            f'_Static_assert({condition}, "{name}");'
            for parameter, kind in zip(parameters.split(","), kinds, strict=True)
            for condition in conditions(re.findall(r"\w+", parameter)[-1], kind)
        ]
        statements.append(f"void as_{name}({parameters}) {{ {' '.join(held)} }}")
    return compiles(statements, folder)


def test_each_prototype_is_that_of_the_header(tmp_path):
    assert mismatches(cuda.PROTOTYPES, tmp_path) == ""
    too_narrow = {"cuMemAlloc_v2": (ctypes.POINTER(ctypes.c_uint), ctypes.c_size_t)}
    assert "cuMemAlloc_v2" in mismatches(too_narrow, tmp_path)


def test_each_number_is_that_of_the_header(tmp_path):
    prefixes = {
        cuda.Attribute: "CU_DEVICE_ATTRIBUTE_",
        cuda.Error: "CUDA_ERROR_",
        cuda.EventFlag: "CU_EVENT_",
        cuda.ComputeMode: "CU_COMPUTEMODE_",
    }
    held = [
        f'_Static_assert({prefix}{member.name} == {member.value}, "");'
        for kind, prefix in prefixes.items()
        for member in kind
    ]
    assert compiles(held, tmp_path) == ""


def address(value):
    return c_uint64(ctypes.addressof(value))


def test_the_computation_gives_the_result_that_the_host_expects():
    blocks, steps = 2, 5
    out = (c_uint32 * (blocks * BLOCK_THREADS))()
    arguments = stress.compute_arguments(ctypes.addressof(out), steps)
    ptx.launch(kernels(), "compute", blocks, BLOCK_THREADS, arguments)
    assert bytes(out) == stress.results_due(len(out), steps)


def test_a_pattern_fills_its_buffer_alone_and_each_changed_word_is_counted():
    words, pattern, right = (c_uint32 * 30)(), Pattern.numbered(2), c_uint64()
    arguments = pattern.arguments(Buffer(ctypes.addressof(words), 4 * 29))
    ptx.launch(kernels(), "fill", 2, 4, arguments)
    assert words[:] == [(n * pattern.factor + pattern.offset) & WORD_MASK for n in range(29)] + [0]
    words[3] ^= 1
    words[28] ^= 1 << 31
    ptx.launch(kernels(), "check", 2, 4, [*arguments, address(right)])
    assert right.value == 27


def test_every_bit_is_written_both_ways():
    first, second = Pattern.numbered(4), Pattern.numbered(5)
    for index in (0, 1, 12345):
        one, other = ((index * p.factor + p.offset) & WORD_MASK for p in (first, second))
        assert one ^ other == WORD_MASK


def test_the_short_kernels_count_their_launches_and_their_time():
    counter = c_uint64(7)
    ptx.launch(kernels(), "count", 1, 1, [address(counter)])
    assert counter.value == 8
    ptx.launch(kernels(), "work", 1, 1, [address(counter), c_uint64(4500)])
    assert counter.value == 8 + 5000
