"""Which instructions this CPU has, and which of them compiled code may use. All by LLVM's names."""

import re
from functools import cache

from llvmlite import binding

_SUM_OF_SQUARES = """define i32 @dot(<16 x i8> %a) {
  %x = sext <16 x i8> %a to <16 x i32>
  %products = mul <16 x i32> %x, %x
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}"""


@cache
def features() -> frozenset[str]:
    """Of an x86 CPU."""
    is_x86 = binding.get_process_triple().startswith("x86_64")
    return frozenset(name for name, has in binding.get_host_cpu_features().items() if has) if is_x86 else frozenset()


def compiled_features(target: tuple[str, str, str] | None = None) -> frozenset[str]:
    """Of Numba's target. Its settings, or a virtual machine, may leave some out, and LLVM aborts on those."""
    from numba.core.registry import cpu_target

    triple, processor, listed = target or cpu_target.target_context.codegen().magic_tuple()
    if triple.startswith("x86_64"):
        return features() & set(re.findall(r"\+([\w.-]+)", listed))
    if not triple.startswith(("aarch64", "arm64")):
        return frozenset()
    # On Arm, LLVM never lists dotprod but infers it from the processor's name. So see whether it would use it.
    machine = binding.Target.from_triple(triple).create_target_machine(processor, listed)
    has_dot = "sdot" in machine.emit_assembly(binding.parse_assembly(_SUM_OF_SQUARES))
    return frozenset({"neon", "dotprod"} if has_dot else {"neon"})


def has_vnni() -> bool:
    return bool(features() & {"avx512vnni", "avxvnni"})


def is_amd() -> bool:
    return "sse4a" in features()  # which no other maker took up


def why_not_fused() -> str | None:
    from numba import config

    if config.DISABLE_JIT:
        return "the fused pass needs Numba's compiler, which NUMBA_DISABLE_JIT turns off"
    if (usable := compiled_features()) >= {"avx2", "fma", "f16c"} or "neon" in usable:
        return None
    return "the fused pass needs AVX2 or Arm's NEON, which this CPU lacks or Numba's settings leave out"
