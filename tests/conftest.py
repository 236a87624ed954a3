import os
from pathlib import Path

import jax
import jobs
import pytest
from hypothesis import HealthCheck, settings

# Eight CPU devices stand in for replicas, unless JAX_PLATFORMS asks for an accelerator.
jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS") or "cpu")
jax.config.update("jax_num_cpu_devices", 8)

# Compiling dominates the tests, and many of them compile the same programs.
CACHE = os.environ.get("JAX_COMPILATION_CACHE_DIR") or Path(__file__).parents[1] / ".jax_cache"
jax.config.update("jax_compilation_cache_dir", str(CACHE))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# What depends on the order and fusing of arithmetic, or computes for longer than it compiles.
FULLY_OPTIMISED = (
    "accelerator/*",
    "compression/*",
    "examples/*",
    "image_losses/test_accuracy.py",
    "image_losses/test_properties.py",
    "test_notebooks.py",
)
# What judges the bits of a compressor or a score, or a program's memory and loops, and the demo.
WITH_DEFAULT_CODE_GENERATOR = (
    "accelerator/*",
    "compression/test_algorithms.py",
    "compression/test_contract.py",
    "compression/test_kernels.py",
    "compression/test_quantized.py",
    "compression/test_routes.py",
    "examples/test_denoise.py",
    "image_losses/*",
    "*lowering*.py",
    "*memory*.py",
    "*sparse*.py",
)


@pytest.fixture(autouse=True, scope="session")
def recompile_what_could_deadlock():
    """Before JAX 0.12.1, CPU devices can deadlock in a cached program whose loops communicate.

    Plain JAX does so too. `gradreduce/core/compilation_cache.py` explains it.
    """
    from jax._src import compilation_cache

    def load_if_safe(*args):
        from replicas import hlo_collectives  # Importing it starts JAX's backend.

        executable, seconds = load(*args)
        for module in executable.hlo_modules() if executable else ():
            # The bodies of loops and branches are printed before the entry computation.
            if hlo_collectives(module.to_string().partition("\nENTRY ")[0]):
                return None, None
        return executable, seconds

    load = compilation_cache.get_executable_and_time
    with pytest.MonkeyPatch.context() as patch:
        if jax.__version_info__ < (0, 12, 1) and jax.config.jax_platforms == "cpu":
            patch.setattr(compilation_cache, "get_executable_and_time", load_if_safe)
        yield


@pytest.fixture(autouse=True, scope="module")
def skip_code_optimisation(request):
    """On a CPU, leaving out LLVM's passes saves a quarter to two fifths of a test's time.

    XLA's own passes, which decide fusion, memory and collectives, still run.
    """
    flag = "jax_disable_most_optimizations"
    before = jax.config.read(flag)
    with pytest.MonkeyPatch.context() as patch:
        if jax.config.jax_platforms == "cpu" and not any(map(request.path.match, FULLY_OPTIMISED)):
            jax.config.update(flag, True)
            patch.setenv(flag.upper(), "1")  # for the processes that the tests start
        yield
    jax.config.update(flag, before)


@pytest.fixture(autouse=True, scope="module")
def use_older_code_generator(request):
    """JAX 0.10 generates a CPU's loops through MLIR, and its older way compiles twice as fast.

    XLA reads its flags once in a process, so here the option has to be added to each compilation.
    """
    is_exempt = any(map(request.path.match, WITH_DEFAULT_CODE_GENERATOR))
    if is_exempt or jax.__version_info__ >= (0, 11) or jax.config.jax_platforms != "cpu":
        yield
        return
    from jax._src import compiler

    def with_option(*args, env_options_overrides=None, **options):
        overrides = {**(env_options_overrides or {}), "xla_cpu_use_fusion_emitters": False}
        return get_compile_options(*args, env_options_overrides=overrides, **options)

    get_compile_options = compiler.get_compile_options
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "get_compile_options", with_option)
        patch.setattr(jobs, "XLA_FLAGS", {"XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false"})
        yield
